#include "cpu/dot_avx512_vnni.h"
#include "cpu/product_int16.h"
#include "cpu/step_winograd_bytes.h"

namespace woq {
namespace {

struct Pairs {
  static WOQ_INLINE void add(Avx512::Ints& sum, Avx512::Ints lanes, const std::byte* pair) {
    __m512i total = _mm512_dpwssd_epi32(sum.all, lanes.all, Avx512::splat_quad(pair));
    WOQ_KEEP_IN_REGISTER(total);
    sum = {total};
  }
};

constexpr GemmKernel kNarrowInt8 = Int8Gemm<Avx512, VnniStep, 6, 2, 16, WinogradByteStep>::tiled();
constexpr GemmKernel kInt8 = VnniGemm::whole(&kNarrowInt8);

}  // namespace

extern const GemmKernel kVnniInt8 = kInt8Kernel<VnniGemm>;
extern const Kernels kAvx512VnniKernels = {.int8 = &kInt8, .product = &Int16Product<Avx512, Pairs, 8, 2>::kKernel};

}  // namespace woq
