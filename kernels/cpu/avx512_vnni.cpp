#include "cpu/dot_avx512_vnni.h"
#include "cpu/product_int16.h"

namespace woq {
namespace {

struct Pairs {
  static WOQ_INLINE void add(Avx512::Ints& sum, Avx512::Ints lanes, const std::byte* pair) {
    __m512i total = _mm512_dpwssd_epi32(sum.all, lanes.all, Avx512::splat_quad(pair));
    WOQ_KEEP_IN_REGISTER(total);
    sum = {total};
  }
};

}  // namespace

extern const GemmKernel kVnniInt8 = kInt8Kernel<VnniGemm>;
extern const Kernels kAvx512VnniKernels = {.int8 = &kVnniInt8, .product = &Int16Product<Avx512, Pairs, 8, 2>::kKernel};

}  // namespace woq
