// The vector types and operations of vec_avx2.h, as 512-bit registers.
#pragma once

#include "cpu/vec_avx2.h"

namespace woq {
namespace {

struct Avx512 {
  struct Floats {
    __m512 all;
    WOQ_INLINE Floats operator-(Floats b) const { return {_mm512_sub_ps(all, b.all)}; }
    WOQ_INLINE Floats operator*(Floats b) const { return {_mm512_mul_ps(all, b.all)}; }
  };

  struct Ints {
    __m512i all;
    WOQ_INLINE Ints operator>>(int bits) const { return bits == 0 ? *this : Ints{_mm512_srli_epi32(all, bits)}; }
    WOQ_INLINE Ints operator&(uint32_t mask) const {
      return {_mm512_and_si512(all, _mm512_set1_epi32(static_cast<int>(mask)))};
    }
    WOQ_INLINE Ints operator|(Ints b) const { return {_mm512_or_si512(all, b.all)}; }
    WOQ_INLINE Ints operator*(Ints b) const { return {_mm512_mullo_epi32(all, b.all)}; }
    WOQ_INLINE Ints operator+(Ints b) const { return {_mm512_add_epi32(all, b.all)}; }
    WOQ_INLINE Ints operator-(Ints b) const { return {_mm512_sub_epi32(all, b.all)}; }
  };

  static WOQ_INLINE Ints splat_int(int32_t value) { return {_mm512_set1_epi32(value)}; }
  static WOQ_INLINE Floats splat(float value) { return {_mm512_set1_ps(value)}; }
  static WOQ_INLINE __m512i splat_quad(const void* four) { return _mm512_set1_epi32(read_as<int32_t>(four)); }
  static WOQ_INLINE Floats load(const void* from) { return {_mm512_loadu_ps(from)}; }
  static WOQ_INLINE void store(void* to, Floats value) { _mm512_storeu_ps(to, value.all); }
  static WOQ_INLINE Ints load_ints(const void* from) { return {_mm512_loadu_si512(from)}; }
  static WOQ_INLINE void store_ints(void* to, Ints value) { _mm512_storeu_si512(to, value.all); }

  static WOQ_INLINE Floats load_bf16(const void* from) {
    const __m256i halves = _mm256_loadu_si256(static_cast<const __m256i*>(from));
    return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16))};
  }
  static WOQ_INLINE Floats load_fp16(const void* from) {
    return {_mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)))};
  }
  static WOQ_INLINE Floats load_u8(const void* from) {
    return to_floats({_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from)))});
  }

  static WOQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.all, b.all, c.all)}; }
  static WOQ_INLINE Floats to_floats(Ints value) { return {_mm512_cvtepi32_ps(value.all)}; }

  static WOQ_INLINE Ints shift_right(Ints value, int bits) {
    return {_mm512_srlv_epi32(value.all, _mm512_set1_epi32(bits))};
  }

  using Table = __m512i;
  static WOQ_INLINE Table load_table(const uint8_t* entries) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(entries)));
  }
  static WOQ_INLINE Ints look_up(Table table, Ints bytes) { return {_mm512_shuffle_epi8(table, bytes.all)}; }

  static WOQ_INLINE Ints add_words(Ints a, Ints b) { return {_mm512_add_epi16(a.all, b.all)}; }
  static WOQ_INLINE Ints dot_byte_pairs(Ints codes, const int8_t* four) {
    return {_mm512_maddubs_epi16(codes.all, splat_quad(four))};
  }
  static WOQ_INLINE Ints dot_words(Ints a, Ints b) { return {_mm512_madd_epi16(a.all, b.all)}; }
  static WOQ_INLINE Ints repeat_low_word(Ints value) {
    const __m512i picks = _mm512_broadcast_i32x4(_mm_setr_epi32(0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c));
    return {_mm512_shuffle_epi8(value.all, picks)};
  }
  static WOQ_INLINE Ints in_registers(Ints value) {
    WOQ_KEEP_IN_REGISTER(value.all);
    return value;
  }

  template <int Byte>
  static WOQ_INLINE Ints byte_of(Ints value) {
    if constexpr (Byte == 0) return value & 0xffU;
    if constexpr (Byte == 3) return value >> 24;
    constexpr int kPick = -256 + Byte;  // a negative index clears its byte
    return {_mm512_shuffle_epi8(value.all, _mm512_set4_epi32(kPick + 12, kPick + 8, kPick + 4, kPick))};
  }

  // These two reuse AVX2's code, since reductions end in 256-bit registers anyway.
  static WOQ_INLINE float largest_magnitude(const float* inputs, Index count) {
    return Avx2::largest_magnitude(inputs, count);
  }
  static WOQ_INLINE HalfSums store_int8(const float* inputs, float factor, int8_t* to) {
    return Avx2::store_int8(inputs, factor, to);
  }
};

}  // namespace
}  // namespace woq
