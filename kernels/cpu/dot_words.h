// The dot products of int8_step.h, for an ISA that can only sum the products of bytes in pairs, as 16-bit words.
#pragma once

#include "cpu/gemm_int8.h"

namespace woq {

// A word holds 16 products of a 4-bit code and an activation, or 8 of a 5-bit code. It also holds 8 of a 6-bit code
// once the zero is subtracted. So it starts at the zero's term, and may wrap around on its way.
constexpr int kWordBits = kWideBits - 1;

template <class V>
struct WordDot {
  using Ints = typename V::Ints;
  using Codes = Ints;

  // The instruction that adds a lane's two words also multiplies them, so a group's multiple costs nothing.
  struct Sum {
    Ints words;
    WOQ_INLINE Ints operator*(Ints multiples) const { return V::dot_words(words, V::repeat_low_word(multiples)); }
    WOQ_INLINE operator Ints() const { return V::dot_words(words, V::splat_int(0x00010001)); }  // NOLINT(*-explicit-*)
  };

  static WOQ_INLINE Sum start(int32_t first, int32_t /*centring*/) { return {V::splat_int(first)}; }
  static WOQ_INLINE Codes codes(Ints quad) { return quad; }
  static WOQ_INLINE void add(Sum& sum, Codes codes, const int8_t* four) {
    sum = {V::in_registers(V::add_words(sum.words, V::dot_byte_pairs(codes, four)))};
  }
  static WOQ_INLINE Sum finish(Sum sum, int32_t /*first*/) { return sum; }
};

// With 7-bit codes a word holds only one pair of products, so it is widened at once.
template <class V>
struct WideningDot {
  using Sum = typename V::Ints;
  using Codes = Sum;

  static WOQ_INLINE Sum start(int32_t first, int32_t /*centring*/) { return V::splat_int(first); }
  static WOQ_INLINE Codes codes(Codes quad) { return quad; }
  static WOQ_INLINE void add(Sum& sum, Codes codes, const int8_t* four) {
    sum = V::in_registers(sum + typename WordDot<V>::Sum{V::dot_byte_pairs(codes, four)});
  }
  static WOQ_INLINE Sum finish(Sum sum, int32_t /*first*/) { return sum; }
};

// `ByteDot` is the ISA's own way with 8-bit codes, of which even one pair would saturate a word.
template <class V, class ByteDot>
struct WordDots {
  template <int Bits>
  using Dot = std::conditional_t<Bits <= kWordBits, WordDot<V>, std::conditional_t<Bits == 8, ByteDot, WideningDot<V>>>;
  using Step = DotStep<V, Dot, kWordBits>;
};

}  // namespace woq
