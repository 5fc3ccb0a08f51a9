#include "cpu/dot_words.h"
#include "cpu/gemm_dense.h"
#include "cpu/gemm_fp32.h"
#include "cpu/product_int16.h"
#include "cpu/row_ops.h"
#include "cpu/step_winograd.h"
#include "pack/round_row.h"
#include "solve/block_search.h"
#include "solve/search_panel.h"

namespace woq {
namespace {

WOQ_INLINE __m256i add_pairs(__m256i words) { return _mm256_madd_epi16(words, _mm256_set1_epi16(1)); }

// 8-bit codes would saturate maddubs. So multiply |code - 128| by activations that carry its sign, where a
// pair reaches 2 * 128 * 127 at most, and start from the 128 * sum(a) that this leaves out.
struct ByteDot {
  using Sum = Avx2::Ints;
  struct Codes {
    Avx2::Ints centred, magnitudes;
  };

  static WOQ_INLINE Sum start(int32_t first, int32_t centring) {
    const __m256i offset = _mm256_sub_epi32(_mm256_set1_epi32(first), _mm256_set1_epi32(centring));
    return {offset, offset};
  }
  static WOQ_INLINE Codes codes(Avx2::Ints quad) {
    const __m256i low = _mm256_xor_si256(quad.low, _mm256_set1_epi8(-128));
    const __m256i high = _mm256_xor_si256(quad.high, _mm256_set1_epi8(-128));
    return {{low, high}, {_mm256_abs_epi8(low), _mm256_abs_epi8(high)}};
  }
  static WOQ_INLINE void add(Sum& sum, const Codes& codes, const int8_t* four) {
    const auto half = [&](__m256i total, __m256i centred, __m256i magnitudes) WOQ_LAMBDA_INLINE {
      const __m256i pairs = _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(Avx2::splat_quad(four), centred));
      total = _mm256_add_epi32(total, add_pairs(pairs));
      WOQ_KEEP_IN_REGISTER(total);
      return total;
    };
    sum = {half(sum.low, codes.centred.low, codes.magnitudes.low),
           half(sum.high, codes.centred.high, codes.magnitudes.high)};
  }
  static WOQ_INLINE Avx2::Ints finish(Sum sum, int32_t /*first*/) { return sum; }
};

struct Pairs {
  static WOQ_INLINE void add(Avx2::Ints& sum, Avx2::Ints lanes, const std::byte* pair) {
    const __m256i both = Avx2::splat_quad(pair);
    __m256i low = _mm256_add_epi32(sum.low, _mm256_madd_epi16(lanes.low, both));
    __m256i high = _mm256_add_epi32(sum.high, _mm256_madd_epi16(lanes.high, both));
    WOQ_KEEP_IN_REGISTER(low);
    WOQ_KEEP_IN_REGISTER(high);
    sum = {low, high};
  }
};

using Product = Int16Product<Avx2, Pairs, 4, 1>;
constexpr RowOps kRowOps = row_ops<Avx2>(DenseGemm<Avx2, 6>::run);
using Fp32 = Fp32Gemm<Avx2, 6, 1, 8>;
using Step = WordDots<Avx2, ByteDot>::Step;
constexpr GemmKernel kWideInt8 = Int8Gemm<Avx2, Step, 4, 1, 16, WinogradStep<Step>>::tiled();
constexpr GemmKernel kInt8 = Int8Gemm<Avx2, Step, 4, 1, 32, Step, kWordBits>::whole(&kWideInt8);

}  // namespace

extern const Kernels kAvx2Kernels = {round_row, &Fp32::kKernel, &kInt8,       &Fp32::kBf16Kernel,
                                     &kRowOps,  search_blocks,  search_panel, &Product::kKernel};

}  // namespace woq
