// Scalar helpers and 16-bit floats.
//
// Everything here has internal linkage on purpose, and the ISA files use it in place of <algorithm> and <bit>. The
// linker keeps one copy of an inline function with external linkage, and that might be the AVX-512 copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/compiler.h"

namespace woq {

using Index = std::ptrdiff_t;

// kByte is only for the KV cache. It holds a signed 8-bit integer plus 128.
enum class FloatType : uint8_t { kFp32, kBf16, kFp16, kByte };

static constexpr Index size_of(FloatType type) {
  return type == FloatType::kFp32 ? 4 : type == FloatType::kByte ? 1 : 2;
}
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class T>
static constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
static constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// Reads and writes that need no alignment.
template <class T>
static inline T read_as(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
static inline void write_as(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

static inline uint32_t bits_of(float value) { return read_as<uint32_t>(&value); }
static inline float float_of(uint32_t bits) { return read_as<float>(&bits); }

constexpr uint32_t kSignBit = 0x80000000U;
constexpr uint32_t kInfinityBits = 0x7f800000U;

// The sums of the first and the last 16 of 32 integers.
struct HalfSums {
  int32_t first, second;
};

// Rounds to the nearest integer, ties to even, for |value| < 2^22. Unlike nearbyint, it vectorizes on every ISA.
static inline float round_even(float value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

// Returns e^x for x <= 88, within 2e-7, and exactly 0 below -87, so that a masked score has no weight. libm's exp would
// differ in its last bit from one system to another.
static WOQ_INLINE float exponential(float x) {
  const float shifted = larger(x, -87.0F) * 1.44269504F + 0x1.8p23F;  // its low bits now hold round(x / ln 2)
  const float n = shifted - 0x1.8p23F;
  const float r = (larger(x, -87.0F) - n * 0.693359375F) + n * 2.12194440e-4F;  // ln 2 in two parts
  const float series =
      1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
  return x < -87.0F ? 0.0F : series * float_of((bits_of(shifted) + 127U) << 23);
}

static inline float from_bf16(uint16_t half) { return float_of(uint32_t{half} << 16); }

static inline uint16_t to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  const bool nan = (bits & ~kSignBit) > kInfinityBits;
  return static_cast<uint16_t>(nan ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

static inline float from_fp16(uint16_t half) {
  const uint32_t magnitude = half & 0x7fffU;
  const uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7c00U ? 224U << 23 : 112U << 23);
  const uint32_t subnormal = bits_of(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  return float_of((magnitude < 0x400U ? subnormal : rebiased) | ((half & 0x8000U) << 16));
}

static inline uint16_t to_fp16(float value) {
  const uint32_t magnitude = bits_of(value) & ~kSignBit;
  const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);  // the sum's last bit is 2^-24
  const uint32_t normal = smaller((magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13, 0x7c00U);
  const uint32_t half = magnitude < 113U << 23 ? subnormal : (magnitude > kInfinityBits ? 0x7e00U : normal);
  return static_cast<uint16_t>(half | ((bits_of(value) >> 16) & 0x8000U));
}

static inline float read_float(const void* array, Index i, FloatType type) {
  const std::byte* at = static_cast<const std::byte*>(array) + i * size_of(type);
  if (type == FloatType::kFp32) return read_as<float>(at);
  return type == FloatType::kBf16 ? from_bf16(read_as<uint16_t>(at)) : from_fp16(read_as<uint16_t>(at));
}

static inline void write_float(void* array, Index i, FloatType type, float value) {
  std::byte* at = static_cast<std::byte*>(array) + i * size_of(type);
  if (type == FloatType::kFp32) {
    write_as(at, value);
  } else {
    write_as(at, type == FloatType::kBf16 ? to_bf16(value) : to_fp16(value));
  }
}

}  // namespace woq
