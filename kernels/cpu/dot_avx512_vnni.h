#pragma once

#include "cpu/gemm_int8.h"
#include "cpu/vec_avx512.h"

namespace woq {
namespace {

template <int Bits>
struct VnniDot {
  using Sum = Avx512::Ints;
  using Codes = Avx512::Ints;

  static WOQ_INLINE Sum start(int32_t first, int32_t /*centring*/) { return {_mm512_set1_epi32(first)}; }
  static WOQ_INLINE Codes codes(Avx512::Ints quad) { return quad; }
  static WOQ_INLINE void add(Sum& sum, Codes codes, const int8_t* four) {
    __m512i total = _mm512_dpbusd_epi32(sum.all, codes.all, Avx512::splat_quad(four));
    WOQ_KEEP_IN_REGISTER(total);
    sum = {total};
  }
  static WOQ_INLINE Avx512::Ints finish(Sum sum, int32_t /*first*/) { return sum; }
};

using VnniStep = DotStep<Avx512, VnniDot>;
using VnniGemm = Int8Gemm<Avx512, VnniStep, 4, 3, 12>;

}  // namespace
}  // namespace woq
