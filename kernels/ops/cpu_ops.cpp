#include "ops/cpu_ops.h"

#include <algorithm>
#include <cmath>

#include "ops/attention.h"

namespace woq {

void CpuOps::for_each_row(Index rows, FunctionRef<void(Index)> body) const {
  constexpr Index kRowsPerItem = 8;
  team_.for_each(ceil_div(rows, kRowsPerItem), [&](Index item) {
    for (Index row = item * kRowsPerItem; row < std::min(rows, (item + 1) * kRowsPerItem); ++row) body(row);
  });
}

void CpuOps::read(const float* from, Index count, float* host) { std::copy_n(from, count, host); }

void CpuOps::look_up(const Linear& table, std::span<const int32_t> indices, Index offset, float* out) const {
  for_each_row(std::ssize(indices),
               [&](Index row) { table.read_row(indices[row] + offset, out + row * table.inputs()); });
}

void CpuOps::add(const float* x, Index count, float* to) {
  for (Index i = 0; i < count; ++i) to[i] += x[i];
}

void CpuOps::norm(const Norm& norm, const float* x, Index rows, float* out) const {
  const Index width = norm.width();
  for_each_row(rows, [&](Index row) { ops_->normalize(norm.view(), x + row * width, width, out + row * width); });
}

void CpuOps::linear(const Linear& linear, const float* x, Index rows, float* out, bool accumulate) const {
  linear.apply(x, rows, out, accumulate, *ops_, team_);
}

void CpuOps::activate(Activation kind, bool gated, const float* x, Index rows, Index width, float* out) const {
  for_each_row(rows, [&](Index row) {
    const float* from = x + row * width * (gated ? 2 : 1);
    ops_->activate(kind, from, gated ? from + width : nullptr, width, out + row * width);
  });
}

void CpuOps::keep_rows(std::span<const int32_t> rows, Index width, float* x) {
  for (Index to = 0; to < std::ssize(rows); ++to) {
    if (rows[to] != to) std::copy_n(x + rows[to] * width, width, x + to * width);
  }
}

void CpuOps::set_rotations(std::span<const float> frequencies, float gain, std::span<const int32_t> positions) {
  const Index half = std::ssize(frequencies);
  rotations_.resize(positions.size() * 2 * frequencies.size());
  for_each_row(half == 0 ? 0 : std::ssize(positions), [&](Index row) {
    for (Index i = 0; i < half; ++i) {
      // The product is fp32, as in training. Libraries differ in a double's last bit, which the narrowing hides.
      const double angle = static_cast<float>(positions[row]) * frequencies[i];
      rotations_[2 * row * half + i] = gain * static_cast<float>(std::cos(angle));
      rotations_[(2 * row + 1) * half + i] = gain * static_cast<float>(std::sin(angle));
    }
  });
}

void CpuOps::prepare_head(float* head, Index size, const Norm* norm, Index row, float scale) const {
  if (norm != nullptr) ops_->normalize(norm->view(), head, size, head);
  if (rotations_.empty()) {
    for (Index i = 0; i < size; ++i) head[i] *= scale;
    return;
  }
  const Index half = size / 2;
  const float* cosines = &rotations_[row * size];
  const float* sines = cosines + half;
  for (Index i = 0; i < half; ++i) {
    const float a = head[i];
    const float b = head[half + i];
    head[i] = (a * cosines[i] - b * sines[i]) * scale;
    head[half + i] = (b * cosines[i] + a * sines[i]) * scale;
  }
}

void CpuOps::attend(const Model<CpuOps>& model, Index layer, std::span<const Segment<KvCache>> segments, float* qkv,
                    float* out) const {
  const Shape& shape = model.shape;
  const auto& weights = model.layers[layer];
  const Index size = shape.head_size;
  const Index group = shape.heads / shape.kv_heads;
  team_.for_each(std::ssize(segments) * shape.kv_heads, [&](Index item) {
    const Segment<KvCache>& segment = segments[item / shape.kv_heads];
    const Index head = item % shape.kv_heads;
    for (Index token = 0; token < segment.rows; ++token) {
      const Index row = segment.first_row + token;
      float* queries = qkv + row * shape.qkv_width();
      for (Index query = head * group; query < (head + 1) * group; ++query) {
        prepare_head(queries + query * size, size, weights.query_norm.get(), row, weights.score_scale);
      }
      float* key = queries + (shape.heads + head) * size;
      prepare_head(key, size, weights.key_norm.get(), row, 1);
      segment.cache->write(layer, head, segment.first_position + token, key, key + shape.kv_heads * size, *ops_);
    }
  });
  woq::attend({shape, layer, weights.window, segments, qkv, out}, *ops_, team_);
}

}  // namespace woq
