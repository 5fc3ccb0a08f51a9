#include "cpu/gemm_int8.h"
#include "cpu/vec_avx2.h"

namespace woq {
namespace {

template <int Bits>
struct Dot {
  using Sum = Avx2::Ints;
  using Codes = Avx2::Ints;

  static WOQ_INLINE Sum start(int32_t first, int32_t /*centring*/) {
    return {_mm256_set1_epi32(first), _mm256_set1_epi32(first)};
  }
  static WOQ_INLINE Codes codes(Avx2::Ints quad) { return quad; }
  static WOQ_INLINE void add(Sum& sum, Codes codes, const int8_t* four) {
    const __m256i activations = Avx2::splat_quad(four);
    sum = {_mm256_dpbusd_avx_epi32(sum.low, codes.low, activations),
           _mm256_dpbusd_avx_epi32(sum.high, codes.high, activations)};
  }
  static WOQ_INLINE Avx2::Ints finish(Sum sum, int32_t /*first*/) { return sum; }
};

}  // namespace

extern const Kernels kAvxVnniKernels = {.int8 = &kInt8Kernel<Int8Gemm<Avx2, DotStep<Avx2, Dot>, 6, 1, 32>>};

}  // namespace woq
