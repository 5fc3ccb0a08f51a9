#include "cpu/gemm_fp32.h"
#include "cpu/gemm_int8.h"
#include "cpu/vec_avx512.h"
#include "pack/round_row.h"

namespace woq {
namespace {

template <bool Wide>
struct Dot {
  using Sum = Avx512::Ints;
  using Codes = Avx512::Ints;

  static WOQ_INLINE Sum start(int32_t /*activation_sum*/) { return {_mm512_setzero_si512()}; }
  static WOQ_INLINE Codes codes(Avx512::Ints quad) { return quad; }
  static WOQ_INLINE void add(Sum& sum, Codes codes, int32_t four) {
    __m512i total = _mm512_dpbusd_epi32(sum.all, codes.all, _mm512_set1_epi32(four));
    WOQ_KEEP_IN_REGISTER(total);
    sum = {total};
  }
  static WOQ_INLINE Avx512::Ints finish(Sum sum) { return sum; }
};

}  // namespace

extern const Kernels kAvx512VnniKernels = {.round_row = round_row,
                                           .fp32 = &Fp32Gemm<Avx512, 12, 2, 8>::kKernel,
                                           .int8 = &Int8Gemm<Avx512, Dot, 4, 3, 16>::kKernel};

}  // namespace woq
