// Unpacks a step's words, for a bit width that is known at compile time.
#pragma once

#include "sycl/linear.h"

namespace woq::device {

// Returns code `i` of a step. With `i` known at compile time, this is a shift and a mask.
template <int Bits>
inline uint32_t code_of(const uint32_t (&words)[Bits], int i) {
  const int word = i * Bits / 32;
  const int shift = i * Bits % 32;
  const uint32_t carried = shift + Bits > 32 ? words[word + 1] << (32 - shift) : 0;
  return (words[word] >> shift | carried) & (~0U >> (32 - Bits));
}

template <int Bits, FloatType Type>
inline float unpacked(const uint32_t (&words)[Bits], int i, int zero) {
  if constexpr (Bits == 32) return float_of(words[i]);
  if constexpr (Bits == 16) return Matrix::widened(static_cast<uint16_t>(code_of(words, i)), Type);
  return static_cast<float>(static_cast<int>(code_of(words, i)) - zero);
}

// Calls body<Bits, Type>(). Type matters only for a weight of 16-bit floats.
template <class Body>
void with_format(const Matrix& weight, const Body& body) {
  switch (weight.bits) {
    case 2:
      return body.template operator()<2, FloatType::kFp32>();
    case 3:
      return body.template operator()<3, FloatType::kFp32>();
    case 4:
      return body.template operator()<4, FloatType::kFp32>();
    case 8:
      return body.template operator()<8, FloatType::kFp32>();
    case 32:
      return body.template operator()<32, FloatType::kFp32>();
    default:
      return weight.type == FloatType::kBf16 ? body.template operator()<16, FloatType::kBf16>()
                                             : body.template operator()<16, FloatType::kFp16>();
  }
}

}  // namespace woq::device
