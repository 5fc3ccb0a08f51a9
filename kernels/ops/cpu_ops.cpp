#include "ops/cpu_ops.h"

#include <algorithm>
#include <cmath>

#include "ops/attention.h"

namespace woq {

void CpuOps::for_each_row(Index rows, FunctionRef<void(Index)> body) const {
  const Index each = std::clamp(rows / team_.threads() / 2, Index{1}, Index{8});
  team_.for_each(ceil_div(rows, each), [&](Index item) {
    for (Index row = item * each; row < std::min(rows, (item + 1) * each); ++row) body(row);
  });
}

void CpuOps::for_each_run(Index count, FunctionRef<void(Index, Index)> body) const {
  constexpr Index kRun = 1 << 14;
  team_.for_each(ceil_div(count, kRun), [&](Index item) { body(item * kRun, std::min(kRun, count - item * kRun)); });
}

const Segment<KvCache>& CpuOps::segment_of(Segments segments, Index row) {
  return *(std::ranges::upper_bound(segments, row, {}, &Segment<KvCache>::first_row) - 1);
}

void CpuOps::read(const float* from, Index count, float* host) { std::copy_n(from, count, host); }

void CpuOps::look_up(const Linear& table, std::span<const int32_t> indices, Index offset, float* out) const {
  for_each_row(std::ssize(indices),
               [&](Index row) { table.read_row(indices[row] + offset, out + row * table.inputs()); });
}

void CpuOps::add(const float* x, float gain, Index count, float* to) const {
  for_each_run(count, [&](Index first, Index some) { ops_->add_scaled(x + first, gain, some, to + first); });
}

void CpuOps::scale(float gain, Index count, float* x) const {
  for_each_run(count, [&](Index first, Index some) {
    for (float& value : std::span(x + first, some)) value *= gain;
  });
}

void CpuOps::cap(float cap, Index count, float* x) const {
  for_each_run(count, [&](Index first, Index some) { ops_->cap(cap, some, x + first); });
}

void CpuOps::norm(const Norm& norm, const float* x, Index rows, float* out) const {
  const Index width = norm.width();
  for_each_row(rows, [&](Index row) { ops_->normalize(norm.view(), x + row * width, width, out + row * width); });
}

void CpuOps::linear(const Linear& linear, const float* x, Index rows, float* out, bool accumulate) const {
  linear.apply(x, rows, out, accumulate, *ops_, team_);
}

void CpuOps::gated_linear(const Linear& linear, Activation kind, const float* x, Index rows, float* out) const {
  linear.apply_gated(x, rows, kind, out, *ops_, team_);
}

void CpuOps::activate(Activation kind, Rows x, Rows gated, Index rows, Index width, float* out) const {
  constexpr Index kRun = 1024;  // small, so that even a single token's row is split among threads
  const Index runs = ceil_div(width, kRun);
  for_each_row(rows * runs, [&](Index item) {
    const Index row = item / runs;
    const Index first = item % runs * kRun;
    ops_->activate(kind, x.row(row) + first, gated.data == nullptr ? nullptr : gated.row(row) + first,
                   std::min(kRun, width - first), out + row * width + first);
  });
}

void CpuOps::keep_rows(std::span<const int32_t> rows, Index width, float* x) {
  for (Index to = 0; to < std::ssize(rows); ++to) {
    if (rows[to] != to) std::copy_n(x + rows[to] * width, width, x + to * width);
  }
}

void CpuOps::set_rotations(std::span<const Rope> ropes, std::span<const int32_t> positions,
                           std::span<const int32_t> are_long) {
  rotations_.resize(ropes.size());
  rotated_.resize(ropes.size());
  for (size_t table = 0; table < ropes.size(); ++table) {
    const Rope& rope = ropes[table];
    const Index half = std::ssize(rope.frequencies);
    rotated_[table] = 2 * half;
    rotations_[table].resize(positions.size() * 2 * half);
    for_each_row(std::ssize(positions), [&](Index row) {
      const auto& frequencies =
          are_long[row] != 0 && !rope.long_frequencies.empty() ? rope.long_frequencies : rope.frequencies;
      float* out = &rotations_[table][2 * row * half];
      for (Index i = 0; i < half; ++i) {
        // The angle is an fp32 product, as in training. Rounding the double cosine to float hides libm's differences.
        const double angle = static_cast<float>(positions[row]) * frequencies[i];
        out[i] = rope.gain * static_cast<float>(std::cos(angle));
        out[half + i] = rope.gain * static_cast<float>(std::sin(angle));
      }
    });
  }
}

void CpuOps::mix(const Model<CpuOps>::Layer& layer, Index index, Segments segments, float* in, float* out) {
  const auto run_mixer = [&](Segments some, float* inputs, float* outputs) {
    std::visit([&](const auto& mixer) { run(mixer, index, some, inputs, outputs); }, layer.mixer);
  };
  if (std::holds_alternative<Attention>(layer.mixer)) return run_mixer(segments, in, out);
  run_from_settled(index, segments, in, out, layer.mixer_out->inputs(), run_mixer);
}

void CpuOps::prepare_head(float* head, const Attention& attention, const Norm* norm, Index row, float scale) const {
  const Index size = attention.heads.size;
  if (norm != nullptr && norm->width() == size) ops_->normalize(norm->view(), head, size, head);
  const Index half = attention.rope < 0 ? 0 : rotated_[attention.rope] / 2;
  const float* cosines = half == 0 ? nullptr : &rotations_[attention.rope][2 * row * half];
  for (Index i = 0; i < half; ++i) {
    const float a = head[i];
    const float b = head[half + i];
    head[i] = (a * cosines[i] - b * cosines[half + i]) * scale;
    head[half + i] = (b * cosines[i] + a * cosines[half + i]) * scale;
  }
  for (Index i = 2 * half; i < size; ++i) head[i] *= scale;
}

void CpuOps::run(const Attention& attention, Index layer, Segments segments, float* in, float* out) const {
  const Heads& heads = attention.heads;
  const Index stride = attention.inputs();
  const Index rows = segments.back().first_row + segments.back().rows;
  const bool has_keys = attention.shared_layer < 0;
  const auto normalize_all_heads = [&](const Norm* norm, float* x) {
    if (norm == nullptr || norm->width() == heads.size) return;
    for_each_row(rows,
                 [&](Index row) { ops_->normalize(norm->view(), x + row * stride, norm->width(), x + row * stride); });
  };
  normalize_all_heads(attention.query_norm.get(), in);
  if (has_keys) normalize_all_heads(attention.key_norm.get(), in + heads.query_width());
  for_each_row(rows, [&](Index row) {
    const auto& segment = segment_of(segments, row);
    const Index position = segment.first_position + row - segment.first_row;
    const Index periods = attention.temperature == 0 ? 0 : position / attention.temperature_period;
    const float warmth = 1 + attention.temperature * static_cast<float>(std::log1p(periods));
    float* head = in + row * stride;
    for (Index query = 0; query < heads.queries; ++query, head += heads.size) {
      prepare_head(head, attention, attention.query_norm.get(), row, attention.score_scale * warmth);
    }
    for (Index key = 0; has_keys && key < heads.keys; ++key, head += heads.size) {
      prepare_head(head, attention, attention.key_norm.get(), row, 1);
      float* value = head + heads.key_width();
      if (attention.value_norm) ops_->normalize(attention.value_norm->view(), value, heads.size, value);
    }
  });
  (rows > 1 ? team_ : ThreadTeam(1)).for_each(has_keys ? std::ssize(segments) * heads.keys : 0, [&](Index item) {
    const Segment<KvCache>& segment = segments[item / heads.keys];
    const Index head = item % heads.keys;
    for (Index token = 0; token < segment.rows; ++token) {
      const float* key = in + (segment.first_row + token) * stride + (heads.queries + head) * heads.size;
      segment.cache->write(layer, head, segment.first_position + token, key, key + heads.key_width(), *ops_);
    }
  });
  attend({heads,
          has_keys ? layer : attention.shared_layer,
          attention.window,
          attention.sinks,
          segments,
          {in, stride},
          out},
         *ops_, team_);
  const Index width = heads.query_width();
  for_each_row(attention.gated ? rows : 0, [&](Index row) {
    float* used = in + row * stride;  // the queries are no longer needed, so they serve as scratch
    ops_->activate(Activation::kSigmoid, used + stride - width, out + row * width, width, used);
    std::copy_n(used, width, out + row * width);
  });
}

CacheFormat cache_format(const Model<CpuOps>& model, FloatType type) {
  using M = Model<CpuOps>;
  CacheFormat format;
  for (const M::Layer& layer : model.layers) {
    LayerFormat& own = format.emplace_back();
    if (const auto* net = std::get_if<M::DeltaNet>(&layer.mixer)) {
      own.state_floats = round_up(net->convolution.history_floats(), kPanel) + net->value_heads * net->head_floats();
      own.guess_floats = net->inputs();
    } else if (const auto* mixer = std::get_if<M::GatedConvolution>(&layer.mixer)) {
      own.state_floats = mixer->convolution.history_floats();
      own.guess_floats = mixer->inputs();
    } else if (const auto& attention = std::get<M::Attention>(layer.mixer); attention.shared_layer < 0) {
      // The ring is larger than the window, since a whole chunk of rows is written before any of them attends, and the
      // rest of a key's panel is cleared when the panel is begun.
      const Index ring = attention.window == 0 ? 0 : round_up(attention.window + chunk_rows(model) + kPanel, kKeyChunk);
      own = {attention.heads.keys, attention.heads.size, type, attention.window, ring};
    }
  }
  return format;
}

}  // namespace woq
