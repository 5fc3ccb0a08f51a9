#include "cpu/dot_words.h"
#include "cpu/gemm_dense.h"
#include "cpu/gemm_fp32.h"
#include "cpu/row_ops.h"
#include "cpu/vec_avx512.h"
#include "pack/round_row.h"
#include "solve/block_search.h"

namespace woq {
namespace {

// The low and high nibbles of 8-bit codes are multiplied separately.
struct ByteDot {
  using Narrow = WordDot<Avx512>;
  struct Sum {
    Narrow::Sum low, high;
  };
  struct Codes {
    Avx512::Ints low, high;
  };

  static WOQ_INLINE Sum start(int32_t /*first*/, int32_t /*centring*/) {
    return {Narrow::start(0, 0), Narrow::start(0, 0)};
  }
  static WOQ_INLINE Codes codes(Avx512::Ints quad) { return {quad & 0x0f0f0f0fU, (quad >> 4) & 0x0f0f0f0fU}; }
  static WOQ_INLINE void add(Sum& sum, const Codes& codes, const int8_t* four) {
    Narrow::add(sum.low, codes.low, four);
    Narrow::add(sum.high, codes.high, four);
  }
  static WOQ_INLINE Avx512::Ints finish(const Sum& sum, int32_t first) {
    return Avx512::splat_int(first) + sum.low + Avx512::dot_words(sum.high.words, Avx512::splat_int(0x00100010));
  }
};

constexpr RowOps kRowOps = row_ops<Avx2>(DenseGemm<Avx512, 24>::run);
using Fp32 = Fp32Gemm<Avx512, 12, 2, 8>;
using Int8 = Int8Gemm<Avx512, WordDots<Avx512, ByteDot>::Step, 4, 2, 16>;

}  // namespace

extern const GemmKernel kAvx512EmulatedBf16 = Fp32::kBf16Kernel;
extern const Kernels kAvx512Kernels = {round_row, &Fp32::kKernel, &kInt8Kernel<Int8>, &kAvx512EmulatedBf16,
                                       &kRowOps,  search_blocks};

}  // namespace woq
