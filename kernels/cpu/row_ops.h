// The arithmetic around the GEMM: norms, activations, softmax and recurrences.
//
// These are plain loops, which each ISA file compiles and the compiler vectorizes. Sums run in 16 fixed lanes, so every
// ISA gives the same bits.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): std::sqrt is a shared inline function

#include <type_traits>

#include "cpu/kernel.h"

namespace woq {

constexpr float kSiluLimit = 7;

static WOQ_INLINE float sigmoid(float x) { return 1 / (1 + exponential(smaller(-x, 88.0F))); }

// The normal distribution's cumulative function, from Abramowitz and Stegun's 7.1.26.
static WOQ_INLINE float normal_cdf(float x) {
  const float t = 1 / (1 + 0.3275911F * 0.70710678F * larger(x, -x));
  const float series =
      t * (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
  const float tail = 0.5F * series * exponential(-0.5F * x * x);
  return x < 0 ? tail : 1 - tail;
}

template <class Term, class Combine>
static WOQ_INLINE float reduce(Index count, float start, const Term& term, const Combine& combine) {
  float lanes[kPanel];
  for (float& lane : lanes) lane = start;
  Index i = 0;
  for (; i + kPanel <= count; i += kPanel) {
    WOQ_NO_UNROLL for (Index lane = 0; lane < kPanel; ++lane) lanes[lane] = combine(lanes[lane], term(i + lane));
  }
  for (; i < count; ++i) lanes[i % kPanel] = combine(lanes[i % kPanel], term(i));
  WOQ_UNROLL for (Index half = kPanel / 2; half > 0; half /= 2) {
    WOQ_UNROLL for (Index lane = 0; lane < half; ++lane) lanes[lane] = combine(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

template <class Term>
static WOQ_INLINE float sum_of(Index count, const Term& term) {
  return reduce(count, 0, term, [](float a, float b) { return a + b; });
}

static inline void normalize(const Normalization& norm, const float* x, Index count, float* out) {
  const auto size = static_cast<float>(count);
  const float mean = norm.centred ? sum_of(count, [&](Index i) { return x[i]; }) / size : 0;
  const float variance = sum_of(count, [&](Index i) { return (x[i] - mean) * (x[i] - mean); }) / size;
  const float factor = 1 / sqrtf(variance + norm.epsilon);
  const float* weight = norm.weight;
  const float* bias = norm.bias;
  for (Index i = 0; i < count; ++i) out[i] = (x[i] - mean) * factor * weight[i] + bias[i];
}

static inline void activate(Activation kind, const float* __restrict x, const float* __restrict gated, Index count,
                            float* __restrict out) {
  const auto apply = [&](const auto& function) WOQ_LAMBDA_INLINE {
    for (Index i = 0; i < count; ++i) out[i] = function(x[i]);
  };
  switch (kind) {
    case Activation::kSilu:
      apply([](float v) { return v * sigmoid(v); });
      break;
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      apply([](float v) { return v * sigmoid(v * (1.59576912F + 0.0713548163F * v * v)); });
      break;
    case Activation::kGelu:
      apply([](float v) { return v * normal_cdf(v); });
      break;
    case Activation::kRelu:
      apply([](float v) { return larger(v, 0.0F); });
      break;
    case Activation::kSigmoid:
      apply([](float v) { return sigmoid(v); });
      break;
    case Activation::kClampedSilu:
      apply([](float v) { return smaller(v, kSiluLimit) * sigmoid(1.702F * smaller(v, kSiluLimit)); });
      for (Index i = 0; gated != nullptr && i < count; ++i) {
        out[i] *= larger(smaller(gated[i], kSiluLimit), -kSiluLimit) + 1;
      }
      return;
  }
  for (Index i = 0; gated != nullptr && i < count; ++i) out[i] *= gated[i];
}

static inline Softmax exponentiate(float* scores, Index count) {
  const float peak =
      reduce(count, scores[0], [&](Index i) { return scores[i]; }, [](float a, float b) { return larger(a, b); });
  for (Index i = 0; i < count; ++i) scores[i] = exponential(scores[i] - peak);
  return {peak, sum_of(count, [&](Index i) { return scores[i]; })};
}

// Returns the largest absolute value, or NaN if any value is NaN.
static WOQ_INLINE float largest_magnitude(const float* x, Index count) {
  uint32_t largest = 0;
  for (Index i = 0; i < count; ++i) largest = larger(largest, bits_of(x[i]) & ~kSignBit);
  return float_of(largest);
}

static inline float narrow_to_bytes(const float* __restrict x, Index count, uint8_t* __restrict out) {
  const float peak = larger(largest_magnitude(x, count), kTinyBlock);
  // The float sum's low byte is the rounded product plus 128.
  for (Index i = 0; i < count; ++i) out[i] = static_cast<uint8_t>(bits_of(x[i] * (127 / peak) + (0x1.8p23F + 128)));
  return peak / 127;
}

// `V` converts with an instruction, unless it is void.
template <class V>
static inline float narrow_to_fp16(const float* __restrict x, Index count, uint16_t* __restrict out) {
  constexpr float kLargest = 65504;
  constexpr float kSmallestNormal = 0x1p-14F;
  const float peak = largest_magnitude(x, count);
  const float power_of_two = float_of(bits_of(peak) & kInfinityBits);
  const bool out_of_range = peak > kLargest || (peak < kSmallestNormal && power_of_two > 0);
  const float scale = out_of_range ? power_of_two : 1;
  const float inverse = 1 / scale;
  Index i = 0;
  if constexpr (!std::is_void_v<V>) {
    for (; i + 8 <= count; i += 8) V::store_fp16(x + i, inverse, out + i);
  }
  for (; i < count; ++i) out[i] = to_fp16(x[i] * inverse);
  return scale;
}

static inline void add_products(const float* __restrict a, const float* __restrict b, Index count,
                                float* __restrict to) {
  for (Index i = 0; i < count; ++i) to[i] += a[i] * b[i];
}

static inline void add_scaled(const float* __restrict x, float gain, Index count, float* __restrict to) {
  for (Index i = 0; i < count; ++i) to[i] += x[i] * gain;
}

static inline void cap(float cap, Index count, float* x) {
  for (Index i = 0; i < count; ++i) x[i] = cap * (2 * sigmoid(2 * x[i] / cap) - 1);
}

// The strip of state stays in the L1 cache for all the tokens, and each token passes over it once: as a row is updated,
// it is also multiplied by the next token's key. The chunked form of the rule has as much arithmetic, and would make
// prefill and decoding give different bits. GCC doesn't vectorize the inner loops if it is told to unroll them.
static inline void delta_rule(const DeltaJob& job) {
  float* __restrict state = job.state;
  float recalled[kDeltaStrip] = {};
  for (Index i = 0; i < job.key_size; ++i) {
    for (Index j = 0; j < kDeltaStrip; ++j) recalled[j] += state[i * kDeltaStrip + j] * job.keys[i];
  }
  for (Index token = 0; token < job.tokens; ++token) {
    const float* __restrict key = job.keys + token * job.stride;
    const float* __restrict next_key = token + 1 < job.tokens ? key + job.stride : key;
    const float* __restrict query = job.queries + token * job.stride;
    const float decay = job.decays[token * job.gate_stride];
    const float strength = job.strengths[token * job.gate_stride];
    float change[kDeltaStrip] = {};
    float out[kDeltaStrip] = {};
    for (Index j = 0; j < job.columns; ++j) change[j] = job.values[token * job.stride + j];
    for (Index j = 0; j < kDeltaStrip; ++j) {
      change[j] = (change[j] - decay * recalled[j]) * strength;
      recalled[j] = 0;
    }
    for (Index i = 0; i < job.key_size; ++i) {
      for (Index j = 0; j < kDeltaStrip; ++j) {
        const float updated = state[i * kDeltaStrip + j] * decay + key[i] * change[j];
        state[i * kDeltaStrip + j] = updated;
        out[j] += updated * query[i];
        recalled[j] += updated * next_key[i];
      }
    }
    for (Index j = 0; j < job.columns; ++j) job.out[token * job.out_stride + j] = out[j];
  }
}

template <class V = void>
static constexpr RowOps row_ops(decltype(RowOps::dense) dense) {
  return {normalize,    activate,   exponentiate, narrow_to_fp16<V>, narrow_to_bytes, dense,
          add_products, add_scaled, cap,          delta_rule};
}

}  // namespace woq
