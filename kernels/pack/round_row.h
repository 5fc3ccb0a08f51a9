// Round-to-nearest quantization of one row, as docs/format.md defines it.
//
// These are plain loops, which each ISA file compiles and the compiler vectorizes. Every operation is exactly rounded
// IEEE arithmetic, so all ISAs write the same bytes.
#pragma once

#include "pack/bit_stream.h"
#include "pack/rounding.h"

namespace woq {

static inline void widen(const void* from, FloatType type, Index count, float* __restrict to) {
  const auto* halves = static_cast<const uint16_t*>(from);
  if (type == FloatType::kFp32) {
    std::memcpy(to, from, static_cast<size_t>(count) * sizeof(float));
  } else if (type == FloatType::kBf16) {
    for (Index i = 0; i < count; ++i) to[i] = from_bf16(halves[i]);
  } else {
    for (Index i = 0; i < count; ++i) to[i] = from_fp16(halves[i]);
  }
}

// max(w, 0) and -min(w, 0) of a group, as bit patterns.
struct Extremes {
  uint32_t above, below;
};

// Floats of one sign order like integers, and NaN sorts past infinity, so two integer maxima find the range
// and every value that is not finite.
static inline Extremes find_extremes(const float* weights, Index count) {
  int32_t above = 0;
  uint32_t below = kSignBit;
  for (Index i = 0; i < count; ++i) {
    above = larger(above, read_as<int32_t>(weights + i));
    below = larger(below, read_as<uint32_t>(weights + i));
  }
  return {static_cast<uint32_t>(above), below & ~kSignBit};
}

static inline float ideal_scale(Grid grid, int bits, float above, float below) {
  const auto half = static_cast<float>(1 << (bits - 1));
  if (grid == Grid::kAsym) return (above + below) / (2 * half - 1);
  if (grid == Grid::kSymFull) return (below >= above ? below : -above) / half;
  return larger(above, below) / (half - 1);
}

// Rounds a scale to its stored type. The result is never zero: an underflow gives the type's smallest safe value.
static inline float stored_scale(float ideal, FloatType type) {
  const float smallest = type == FloatType::kFp16 ? 0x1p-24F : 0x1p-126F;
  const float magnitude = larger(float_of(bits_of(ideal) & ~kSignBit), smallest);
  float stored = 0;
  write_float(&stored, 0, type, float_of(bits_of(magnitude) | (bits_of(ideal) & kSignBit)));
  return read_float(&stored, 0, type);
}

static inline void choose_codes(const float* __restrict weights, Index count, float scale, float zero, float top,
                                uint8_t* __restrict codes) {
  for (Index i = 0; i < count; ++i) {
    const float code = smaller(larger(round_even(weights[i] / scale) + zero, 0.0F), top);
    codes[i] = static_cast<uint8_t>(static_cast<int32_t>(code));
  }
}

// `codes` is zero-padded to a multiple of 32, and is overwritten.
template <int Bits>
static inline void pack_codes(uint8_t* codes, Index k, std::byte* packed) {
  for (Index i = 0; i < round_up(k, 32) / 8; ++i) {
    write_as(codes + i * Bits, squeeze_codes<Bits>(read_as<uint64_t>(codes + i * 8)));
  }
  std::memcpy(packed, codes, static_cast<size_t>(packed_row_bytes(k, Bits)));
}

static inline RoundStatus round_row(const RoundJob& job, Index row, float* floats, uint8_t* codes) {
  const Index k = job.k;
  const Index groups = ceil_div(k, job.group_size);
  const auto top = static_cast<float>((1 << job.bits) - 1);
  widen(job.weights + row * k * size_of(job.weight_type), job.weight_type, k, floats);
  for (Index group = 0; group < groups; ++group) {
    const Index first = group * job.group_size;
    const Index count = smaller(job.group_size, k - first);
    const Extremes extremes = find_extremes(floats + first, count);
    const uint32_t largest = larger(extremes.above, extremes.below);
    if (largest >= kInfinityBits) return RoundStatus::kWeightNotFinite;

    const float below = float_of(extremes.below);
    const float ideal = largest == 0 ? 1.0F : ideal_scale(job.grid, job.bits, float_of(extremes.above), below);
    const float scale = stored_scale(ideal, job.scale_type);
    if ((bits_of(scale) & ~kSignBit) >= kInfinityBits) return RoundStatus::kScaleTooLarge;
    write_float(job.scales, row * groups + group, job.scale_type, scale);

    float zero = (top + 1) / 2;
    if (job.grid == Grid::kAsym) {
      zero = smaller(round_even(below / scale), top);
      job.zeros[row * groups + group] = static_cast<uint8_t>(zero);
    }
    choose_codes(floats + first, count, scale, zero, top, codes + first);
  }
  std::memset(codes + k, 0, static_cast<size_t>(round_up(k, 32) - k));
  with_width(job.bits, [&](auto width) {
    pack_codes<decltype(width)::kBits>(codes, k, job.packed + row * packed_row_bytes(k, job.bits));
  });
  return RoundStatus::kOk;
}

}  // namespace woq
