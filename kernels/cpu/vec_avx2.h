// The vector types and operations that kernels take as `V`, here as pairs of 256-bit registers. A vector has 16 lanes,
// one for each output of a panel. No load or store needs alignment.
#pragma once

#include <immintrin.h>

#include "base/compiler.h"
#include "base/numeric.h"

namespace woq {
namespace {

struct Avx2 {
  struct Floats {
    __m256 low, high;
    WOQ_INLINE Floats operator-(Floats b) const { return {_mm256_sub_ps(low, b.low), _mm256_sub_ps(high, b.high)}; }
    WOQ_INLINE Floats operator*(Floats b) const { return {_mm256_mul_ps(low, b.low), _mm256_mul_ps(high, b.high)}; }
  };

  // 32-bit lanes: four codes each, or one signed sum.
  struct Ints {
    __m256i low, high;
    WOQ_INLINE Ints operator>>(int bits) const {
      return bits == 0 ? *this : Ints{_mm256_srli_epi32(low, bits), _mm256_srli_epi32(high, bits)};
    }
    WOQ_INLINE Ints operator&(uint32_t mask) const {
      const __m256i masks = _mm256_set1_epi32(static_cast<int>(mask));
      return {_mm256_and_si256(low, masks), _mm256_and_si256(high, masks)};
    }
    WOQ_INLINE Ints operator|(Ints b) const { return {_mm256_or_si256(low, b.low), _mm256_or_si256(high, b.high)}; }
    WOQ_INLINE Ints operator*(Ints b) const {
      return {_mm256_mullo_epi32(low, b.low), _mm256_mullo_epi32(high, b.high)};
    }
    WOQ_INLINE Ints operator+(Ints b) const { return {_mm256_add_epi32(low, b.low), _mm256_add_epi32(high, b.high)}; }
    WOQ_INLINE Ints operator-(Ints b) const { return {_mm256_sub_epi32(low, b.low), _mm256_sub_epi32(high, b.high)}; }
  };

  static WOQ_INLINE Ints splat_int(int32_t value) { return {_mm256_set1_epi32(value), _mm256_set1_epi32(value)}; }
  static WOQ_INLINE Floats splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }

  static WOQ_INLINE __m256i splat_quad(const void* four) {
    return _mm256_castps_si256(_mm256_set1_ps(read_as<float>(four)));
  }

  static WOQ_INLINE Floats load(const void* from) {
    const auto* floats = static_cast<const float*>(from);
    return {_mm256_loadu_ps(floats), _mm256_loadu_ps(floats + 8)};
  }

  static WOQ_INLINE void store(void* to, Floats value) {
    _mm256_storeu_ps(static_cast<float*>(to), value.low);
    _mm256_storeu_ps(static_cast<float*>(to) + 8, value.high);
  }

  static WOQ_INLINE Ints load_ints(const void* from) {
    const auto* vectors = static_cast<const __m256i*>(from);
    return {_mm256_loadu_si256(vectors), _mm256_loadu_si256(vectors + 1)};
  }

  static WOQ_INLINE void store_ints(void* to, Ints value) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), value.low);
    _mm256_storeu_si256(static_cast<__m256i*>(to) + 1, value.high);
  }

  static WOQ_INLINE Floats load_bf16(const void* from) {
    const auto widen = [&](int half) WOQ_LAMBDA_INLINE {
      const __m128i eight = _mm_loadu_si128(static_cast<const __m128i*>(from) + half);
      return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(eight), 16));
    };
    return {widen(0), widen(1)};
  }

  static WOQ_INLINE Floats load_fp16(const void* from) {
    const auto* halves = static_cast<const __m128i*>(from);
    return {_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
  }

  // Rounds eight products inputs * factor to fp16, ties to even.
  static WOQ_INLINE void store_fp16(const float* inputs, float factor, uint16_t* to) {
    const __m256 products = _mm256_mul_ps(_mm256_loadu_ps(inputs), _mm256_set1_ps(factor));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(products, _MM_FROUND_TO_NEAREST_INT));
  }

  static WOQ_INLINE Floats load_u8(const void* from) {
    const auto widen = [&](int offset) WOQ_LAMBDA_INLINE {
      const void* eight = static_cast<const std::byte*>(from) + offset;
      return _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(eight)));
    };
    return to_floats({widen(0), widen(8)});
  }

  static WOQ_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
  }

  static WOQ_INLINE Floats to_floats(Ints value) {
    return {_mm256_cvtepi32_ps(value.low), _mm256_cvtepi32_ps(value.high)};
  }

  // This is `>>` for a distance that is no constant.
  static WOQ_INLINE Ints shift_right(Ints value, int bits) {
    const __m256i distance = _mm256_set1_epi32(bits);
    return {_mm256_srlv_epi32(value.low, distance), _mm256_srlv_epi32(value.high, distance)};
  }

  // A table has 16 bytes. look_up replaces each byte, which must be below 16, with its entry.
  using Table = __m256i;
  static WOQ_INLINE Table load_table(const uint8_t* entries) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(entries)));
  }
  static WOQ_INLINE Ints look_up(Table table, Ints bytes) {
    return {_mm256_shuffle_epi8(table, bytes.low), _mm256_shuffle_epi8(table, bytes.high)};
  }

  // These take a lane as two 16-bit words. Only the ISAs without a dot product of bytes need them.
  static WOQ_INLINE Ints add_words(Ints a, Ints b) {
    return {_mm256_add_epi16(a.low, b.low), _mm256_add_epi16(a.high, b.high)};
  }
  // Each word becomes the dot product of two unsigned codes with two signed activations. It saturates.
  static WOQ_INLINE Ints dot_byte_pairs(Ints codes, const int8_t* four) {
    const __m256i activations = splat_quad(four);
    return {_mm256_maddubs_epi16(codes.low, activations), _mm256_maddubs_epi16(codes.high, activations)};
  }
  // Each lane becomes the dot product of its words in a and b.
  static WOQ_INLINE Ints dot_words(Ints a, Ints b) {
    return {_mm256_madd_epi16(a.low, b.low), _mm256_madd_epi16(a.high, b.high)};
  }
  static WOQ_INLINE Ints repeat_low_word(Ints value) {
    const __m256i picks = _mm256_broadcastsi128_si256(_mm_setr_epi32(0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c));
    return {_mm256_shuffle_epi8(value.low, picks), _mm256_shuffle_epi8(value.high, picks)};
  }
  static WOQ_INLINE Ints in_registers(Ints value) {
    WOQ_KEEP_IN_REGISTER(value.low);
    WOQ_KEEP_IN_REGISTER(value.high);
    return value;
  }

  template <int Byte>
  static WOQ_INLINE Ints byte_of(Ints value) {
    if constexpr (Byte == 0) return value & 0xffU;
    if constexpr (Byte == 3) return value >> 24;
    constexpr int kPick = -256 + Byte;  // a negative index clears its byte
    const __m256i picks =
        _mm256_setr_epi32(kPick, kPick + 4, kPick + 8, kPick + 12, kPick, kPick + 4, kPick + 8, kPick + 12);
    return {_mm256_shuffle_epi8(value.low, picks), _mm256_shuffle_epi8(value.high, picks)};
  }

  // Returns the largest absolute value, or NaN if any is NaN. `count` is a multiple of 32.
  static WOQ_INLINE float largest_magnitude(const float* inputs, Index count) {
    const auto magnitudes = [](Floats value) WOQ_LAMBDA_INLINE {
      const Ints bits = Ints{_mm256_castps_si256(value.low), _mm256_castps_si256(value.high)} & ~kSignBit;
      return _mm256_max_epi32(bits.low, bits.high);
    };
    __m256i eight = _mm256_setzero_si256();
    for (Index i = 0; i < count; i += 32) {
      eight =
          _mm256_max_epi32(eight, _mm256_max_epi32(magnitudes(load(inputs + i)), magnitudes(load(inputs + i + 16))));
    }
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0xb1))));
  }

  // Rounds 32 products inputs * factor, all within [-127, 127], ties to even. Returns their sums.
  static WOQ_INLINE HalfSums store_int8(const float* inputs, float factor, int8_t* to) {
    const Floats a = load(inputs) * splat(factor);
    const Floats b = load(inputs + 16) * splat(factor);
    const __m256i first = _mm256_packs_epi32(_mm256_cvtps_epi32(a.low), _mm256_cvtps_epi32(a.high));
    const __m256i second = _mm256_packs_epi32(_mm256_cvtps_epi32(b.low), _mm256_cvtps_epi32(b.high));
    const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // packing works within 128-bit halves
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm256_permutevar8x32_epi32(_mm256_packs_epi16(first, second), in_order));
    // In each 128-bit half, two lanes sum parts of `first`, and two of `second`.
    const __m256i eight =
        _mm256_madd_epi16(_mm256_add_epi16(_mm256_unpacklo_epi64(first, second), _mm256_unpackhi_epi64(first, second)),
                          _mm256_set1_epi16(1));
    __m128i four = _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
    four = _mm_add_epi32(four, _mm_shuffle_epi32(four, 0xb1));
    return {_mm_cvtsi128_si32(four), _mm_extract_epi32(four, 2)};
  }
};

}  // namespace
}  // namespace woq
