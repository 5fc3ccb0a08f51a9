// The mixers that keep a state of a fixed size. Each token's arithmetic is the same in prefill and in decoding.
#include <algorithm>
#include <cmath>

#include "ops/cpu_ops.h"

namespace woq {
namespace {

// This works in double, so that rounding to float hides the last-bit differences between math libraries.
float softplus(double x) { return static_cast<float>(x > 20 ? x : std::log1p(std::exp(x))); }

// Returns how many of a segment's rows are no guesses. Only those may change its state.
Index certain_rows(const Segment<KvCache>& segment) {
  return std::clamp(segment.cache->first_guess - segment.first_position, Index{0}, segment.rows);
}

}  // namespace

void CpuOps::run_from_settled(Index layer, Segments segments, float* in, float* out, Index outputs,
                              FunctionRef<void(Segments, float*, float*)> mixer) {
  const Index inputs = segments.front().cache->format()[layer].guess_floats;
  Index rows = 0;
  extended_.clear();
  for (const Segment<KvCache>& segment : segments) {
    const Index start = std::min(segment.cache->unsettled(layer).position, segment.first_position);
    extended_.push_back({segment.cache, rows, segment.first_position + segment.rows - start, start});
    rows += extended_.back().rows;
  }
  const bool is_extended = rows > segments.back().first_row + segments.back().rows;
  float* all_in = is_extended ? extended_in_.reserve<float>(rows * inputs) : in;
  float* all_out = is_extended ? extended_out_.reserve<float>(rows * outputs) : out;
  for (size_t i = 0; i < segments.size(); ++i) {
    const Segment<KvCache>& whole = extended_[i];
    KvCache::Unsettled& unsettled = whole.cache->unsettled(layer);
    float* first = all_in + whole.first_row * inputs;
    if (is_extended) {
      float* after = std::copy_n(unsettled.inputs.data(), (whole.rows - segments[i].rows) * inputs, first);
      std::copy_n(in + segments[i].first_row * inputs, segments[i].rows * inputs, after);
    }
    unsettled.position = whole.first_position + certain_rows(whole);
    unsettled.inputs.assign(first + certain_rows(whole) * inputs, first + whole.rows * inputs);
  }
  mixer(extended_, all_in, all_out);
  for (size_t i = 0; is_extended && i < segments.size(); ++i) {
    const Index first_new = extended_[i].first_row + extended_[i].rows - segments[i].rows;
    std::copy_n(all_out + first_new * outputs, segments[i].rows * outputs, out + segments[i].first_row * outputs);
  }
}

void CpuOps::convolve(const Convolution& convolution, Index layer, Segments segments, Rows x,
                      FunctionRef<void(Index, float*)> finish) const {
  const Index channels = convolution.channels();
  const Index past = convolution.taps - 1;
  // Returns an input row. `place` counts from `past` rows before the segment's first, which come from the state.
  const auto input = [&](const Segment<KvCache>& segment, Index place) -> const float* {
    return place < past ? segment.cache->state(layer) + place * channels : x.row(segment.first_row + place - past);
  };
  for (const Segment<KvCache>& segment : segments) {
    if (segment.first_position > 0) continue;
    std::fill_n(segment.cache->state(layer), segment.cache->format()[layer].state_floats, 0.0F);
  }
  for_each_row(segments.back().first_row + segments.back().rows, [&](Index row) {
    thread_local Buffer buffer;
    const auto& segment = segment_of(segments, row);
    auto* sums = buffer.reserve<float>(channels);
    std::ranges::copy(convolution.bias, sums);
    for (Index tap = 0; tap <= past; ++tap) {
      ops_->add_products(&convolution.weights[tap * channels], input(segment, row - segment.first_row + tap), channels,
                         sums);
    }
    finish(row, sums);
  });
  for (const Segment<KvCache>& segment : segments) {
    for (Index place = 0, certain = certain_rows(segment); certain > 0 && place < past; ++place) {
      std::copy_n(input(segment, certain + place), channels, segment.cache->state(layer) + place * channels);
    }
  }
}

void CpuOps::run(const Model<CpuOps>::GatedConvolution& mixer, Index layer, Segments segments, float* in, float* out) {
  const Index width = mixer.outputs();
  for_each_row(segments.back().first_row + segments.back().rows, [&](Index row) {
    float* gate = in + 3 * row * width;
    for (Index i = 0; i < width; ++i) gate[i] *= gate[2 * width + i];
  });
  convolve(mixer.convolution, layer, segments, {in, 3 * width}, [&](Index row, const float* values) {
    const float* gate = in + (3 * row + 1) * width;
    for (Index i = 0; i < width; ++i) out[row * width + i] = values[i] * gate[i];
  });
}

void CpuOps::run(const Model<CpuOps>::DeltaNet& net, Index layer, Segments segments, float* in, float* out) {
  const Index channels = net.convolution.channels();
  const Index stride = net.inputs();
  const Index key_width = net.key_heads * net.key_size;
  auto* mixed = scratch_.reserve<float>((segments.back().first_row + segments.back().rows) * channels);
  float* strengths = in + channels + net.outputs();
  float* decays = strengths + net.value_heads;
  convolve(net.convolution, layer, segments, {in, stride}, [&](Index row, const float* values) {
    float* queries = mixed + row * channels;
    ops_->activate(Activation::kSilu, values, nullptr, channels, queries);
    for (float* head = queries; head < queries + key_width; head += net.key_size) {
      ops_->normalize(net.query_norm->view(), head, net.key_size, head);
      ops_->normalize(net.key_norm->view(), head + key_width, net.key_size, head + key_width);
    }
    for (Index head = 0; head < net.value_heads; ++head) {
      float& strength = strengths[row * stride + head];
      float& decay = decays[row * stride + head];
      strength = 1 / (1 + exponential(smaller(-strength, 88.0F)));
      decay = exponential(-net.decay_rates[head] * softplus(decay + net.step_biases[head]));
    }
  });
  team_.for_each(std::ssize(segments) * net.value_heads, [&](Index item) {
    thread_local Buffer buffer;
    const Segment<KvCache>& segment = segments[item / net.value_heads];
    const Index head = item % net.value_heads;
    const float* first = mixed + segment.first_row * channels;
    const Index key_head = net.tiled_heads ? head % net.key_heads : head / (net.value_heads / net.key_heads);
    const float* queries = first + key_head * net.key_size;
    float* state = segment.cache->state(layer) + round_up(net.convolution.history_floats(), kPanel);
    const Index strip_floats = net.key_size * kDeltaStrip;
    auto* spare_strip = buffer.reserve<float>(strip_floats + segment.rows * net.value_size);
    float* values = spare_strip + strip_floats;
    const Index certain = certain_rows(segment);
    for (Index column = 0; column < net.value_size; column += kDeltaStrip) {
      const auto advance = [&](float* strip, Index start, Index end) {
        ops_->delta_rule({.queries = queries + start * channels,
                          .keys = queries + start * channels + key_width,
                          .values = first + start * channels + 2 * key_width + head * net.value_size + column,
                          .stride = channels,
                          .strengths = strengths + (segment.first_row + start) * stride + head,
                          .decays = decays + (segment.first_row + start) * stride + head,
                          .gate_stride = stride,
                          .tokens = end - start,
                          .key_size = net.key_size,
                          .columns = std::min(kDeltaStrip, net.value_size - column),
                          .state = strip,
                          .out = values + start * net.value_size + column,
                          .out_stride = net.value_size});
      };
      float* strip = state + head * net.head_floats() + column * net.key_size;
      if (certain > 0) advance(strip, 0, certain);
      if (certain == segment.rows) continue;
      std::copy_n(strip, strip_floats, spare_strip);
      advance(spare_strip, certain, segment.rows);
    }
    for (Index row = segment.first_row; row < segment.first_row + segment.rows; ++row, values += net.value_size) {
      ops_->normalize(net.output_norm->view(), values, net.value_size, values);
      ops_->activate(Activation::kSilu, in + row * stride + channels + head * net.value_size, values, net.value_size,
                     out + row * net.outputs() + head * net.value_size);
    }
  });
}

}  // namespace woq
