// The vector types and operations of vec_avx2.h as four 128-bit registers, and the dot product with sdot.
#pragma once

#include <arm_neon.h>

#include "base/compiler.h"
#include "base/numeric.h"

namespace woq {
namespace {

struct Neon {
  template <class Vector, class Part>
  static WOQ_INLINE Vector each(const Part& part) {
    return {{part(0), part(1), part(2), part(3)}};
  }

  struct Floats {
    float32x4_t at[4];
    WOQ_INLINE Floats operator-(const Floats& b) const {
      return each<Floats>([&](int i) { return vsubq_f32(at[i], b.at[i]); });
    }
    WOQ_INLINE Floats operator*(const Floats& b) const {
      return each<Floats>([&](int i) { return vmulq_f32(at[i], b.at[i]); });
    }
  };

  struct Ints {
    uint32x4_t at[4];
    WOQ_INLINE Ints operator>>(int bits) const {
      return each<Ints>([&](int i) { return at[i] >> bits; });
    }
    WOQ_INLINE Ints operator&(uint32_t mask) const {
      return each<Ints>([&](int i) { return at[i] & mask; });
    }
    WOQ_INLINE Ints operator|(const Ints& b) const {
      return each<Ints>([&](int i) { return at[i] | b.at[i]; });
    }
    WOQ_INLINE Ints operator*(const Ints& b) const {
      return each<Ints>([&](int i) { return at[i] * b.at[i]; });
    }
    WOQ_INLINE Ints operator+(const Ints& b) const {
      return each<Ints>([&](int i) { return at[i] + b.at[i]; });
    }
    WOQ_INLINE Ints operator-(const Ints& b) const {
      return each<Ints>([&](int i) { return at[i] - b.at[i]; });
    }
  };

  static WOQ_INLINE Ints splat_int(int32_t value) {
    return each<Ints>([&](int) { return vdupq_n_u32(static_cast<uint32_t>(value)); });
  }
  static WOQ_INLINE Floats splat(float value) {
    return each<Floats>([&](int) { return vdupq_n_f32(value); });
  }

  static WOQ_INLINE Floats load(const void* from) {
    return each<Floats>([&](int i) { return vld1q_f32(static_cast<const float*>(from) + 4 * i); });
  }
  static WOQ_INLINE void store(void* to, const Floats& value) {
    WOQ_UNROLL for (int i = 0; i < 4; ++i) vst1q_f32(static_cast<float*>(to) + 4 * i, value.at[i]);
  }
  static WOQ_INLINE Ints load_ints(const void* from) {
    return each<Ints>([&](int i) { return vld1q_u32(static_cast<const uint32_t*>(from) + 4 * i); });
  }
  static WOQ_INLINE void store_ints(void* to, const Ints& value) {
    WOQ_UNROLL for (int i = 0; i < 4; ++i) vst1q_u32(static_cast<uint32_t*>(to) + 4 * i, value.at[i]);
  }

  static WOQ_INLINE Floats load_bf16(const void* from) {
    const auto* halves = static_cast<const uint16_t*>(from);
    return each<Floats>([&](int i) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(halves + 4 * i), 16)); });
  }
  static WOQ_INLINE Floats load_fp16(const void* from) {
    const auto* halves = static_cast<const uint16_t*>(from);
    return each<Floats>([&](int i) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves + 4 * i))); });
  }
  static WOQ_INLINE Floats load_u8(const void* from) {
    const uint8x16_t bytes = vld1q_u8(static_cast<const uint8_t*>(from));
    const uint16x8_t low = vmovl_u8(vget_low_u8(bytes));
    const uint16x8_t high = vmovl_high_u8(bytes);
    return to_floats(
        {{vmovl_u16(vget_low_u16(low)), vmovl_high_u16(low), vmovl_u16(vget_low_u16(high)), vmovl_high_u16(high)}});
  }

  static WOQ_INLINE Floats fma(const Floats& a, const Floats& b, const Floats& c) {
    return each<Floats>([&](int i) { return vfmaq_f32(c.at[i], a.at[i], b.at[i]); });
  }
  static WOQ_INLINE Floats to_floats(const Ints& value) {
    return each<Floats>([&](int i) { return vcvtq_f32_s32(vreinterpretq_s32_u32(value.at[i])); });
  }

  static WOQ_INLINE Ints shift_right(const Ints& value, int bits) {
    return each<Ints>([&](int i) { return vshlq_u32(value.at[i], vdupq_n_s32(-bits)); });
  }

  using Table = uint8x16_t;
  static WOQ_INLINE Table load_table(const uint8_t* entries) { return vld1q_u8(entries); }
  static WOQ_INLINE Ints look_up(Table table, const Ints& bytes) {
    return each<Ints>(
        [&](int i) { return vreinterpretq_u32_u8(vqtbl1q_u8(table, vreinterpretq_u8_u32(bytes.at[i]))); });
  }

  template <int Byte>
  static WOQ_INLINE Ints byte_of(const Ints& value) {
    return Byte == 3 ? value >> 24 : (value >> (8 * Byte)) & 0xffU;
  }

  static WOQ_INLINE float largest_magnitude(const float* inputs, Index count) {
    uint32x4_t largest = vdupq_n_u32(0);
    for (Index i = 0; i < count; i += 4)
      largest = vmaxq_u32(largest, vreinterpretq_u32_f32(vabsq_f32(vld1q_f32(inputs + i))));
    return float_of(vmaxvq_u32(largest));
  }

  static WOQ_INLINE HalfSums store_int8(const float* inputs, float factor, int8_t* to) {
    int16x8_t sums[2] = {};
    WOQ_UNROLL for (int i = 0; i < 32; i += 8) {
      const auto four = [&](int at) { return vmovn_s32(vcvtnq_s32_f32(vmulq_n_f32(vld1q_f32(inputs + at), factor))); };
      const int16x8_t eight = vcombine_s16(four(i), four(i + 4));
      vst1_s8(to + i, vmovn_s16(eight));
      sums[i / 16] = vaddq_s16(sums[i / 16], eight);
    }
    return {vaddlvq_s16(sums[0]), vaddlvq_s16(sums[1])};
  }
};

// sdot takes signed bytes on both sides. So 128 is subtracted from 8-bit codes, and the sum starts at 128 * sum(a).
template <int Bits>
struct NeonDot {
  static constexpr bool kWide = Bits == 8;
  using Sum = Neon::Ints;
  using Codes = Neon::Ints;

  static WOQ_INLINE Sum start(int32_t first, int32_t centring) {
    return Neon::each<Sum>([&](int) { return vdupq_n_u32(static_cast<uint32_t>(first - (kWide ? centring : 0))); });
  }
  static WOQ_INLINE Codes codes(const Neon::Ints& quad) {
    return Neon::each<Codes>([&](int i) { return quad.at[i] ^ (kWide ? 0x80808080U : 0U); });
  }
  static WOQ_INLINE void add(Sum& sum, const Codes& codes, const int8_t* four) {
    const int8x16_t activations = vreinterpretq_s8_s32(vdupq_n_s32(read_as<int32_t>(four)));
    sum = Neon::each<Sum>([&](int i) {
      return vreinterpretq_u32_s32(
          vdotq_s32(vreinterpretq_s32_u32(sum.at[i]), vreinterpretq_s8_u32(codes.at[i]), activations));
    });
  }
  static WOQ_INLINE Neon::Ints finish(const Sum& sum, int32_t /*first*/) { return sum; }
};

}  // namespace
}  // namespace woq
