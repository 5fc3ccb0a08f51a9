#include "cpu/gemm_dense.h"
#include "cpu/gemm_fp32.h"
#include "cpu/gemm_int8.h"
#include "cpu/row_ops.h"
#include "cpu/vec_avx512.h"
#include "pack/round_row.h"
#include "solve/block_search.h"

namespace woq {
namespace {

WOQ_INLINE __m512i add_pairs(__m512i words, int16_t factor = 1) {
  return _mm512_madd_epi16(words, _mm512_set1_epi16(factor));
}

// With codes of up to 4 bits, a 16-bit lane sums 16 products of at most 15 * 127, which fits. With up to 7 bits, only
// the two products of one maddubs fit, so they are widened at once.
template <int Bits>
struct Dot {
  static constexpr bool kAnyWidth = false;
  using Sum = Avx512::Ints;
  using Codes = Avx512::Ints;

  static WOQ_INLINE Sum start(int32_t first, int32_t /*centring*/) { return {_mm512_set1_epi32(Bits > 4 ? first : 0)}; }
  static WOQ_INLINE Codes codes(Avx512::Ints quad) { return quad; }
  static WOQ_INLINE void add(Sum& sum, Codes codes, const int8_t* four) {
    const __m512i pairs = _mm512_maddubs_epi16(codes.all, Avx512::splat_quad(four));
    __m512i total = Bits > 4 ? _mm512_add_epi32(sum.all, add_pairs(pairs)) : _mm512_add_epi16(sum.all, pairs);
    WOQ_KEEP_IN_REGISTER(total);
    sum = {total};
  }
  static WOQ_INLINE Avx512::Ints finish(Sum sum, int32_t first) {
    return Bits > 4 ? sum : Sum{_mm512_add_epi32(add_pairs(sum.all), _mm512_set1_epi32(first))};
  }
};

// 8-bit codes would saturate maddubs, so their low and high nibbles are multiplied separately.
template <>
struct Dot<8> {
  using Narrow = Dot<4>;
  struct Sum {
    Avx512::Ints low, high;
  };
  using Codes = Sum;

  static WOQ_INLINE Sum start(int32_t /*first*/, int32_t /*centring*/) {
    return {Narrow::start(0, 0), Narrow::start(0, 0)};
  }
  static WOQ_INLINE Codes codes(Avx512::Ints quad) { return {quad & 0x0f0f0f0fU, (quad >> 4) & 0x0f0f0f0fU}; }
  static WOQ_INLINE void add(Sum& sum, const Codes& codes, const int8_t* four) {
    Narrow::add(sum.low, codes.low, four);
    Narrow::add(sum.high, codes.high, four);
  }
  static WOQ_INLINE Avx512::Ints finish(const Sum& sum, int32_t first) {
    return {_mm512_add_epi32(Narrow::finish(sum.low, first).all, add_pairs(sum.high.all, 16))};
  }
};

constexpr RowOps kRowOps = row_ops<Avx2>(DenseGemm<Avx512, 24>::run);
using Fp32 = Fp32Gemm<Avx512, 12, 2, 8>;
using Int8 = Int8Gemm<Avx512, DotStep<Avx512, Dot>, 4, 2, 16>;

}  // namespace

extern const GemmKernel kAvx512EmulatedBf16 = Fp32::kBf16Kernel;
extern const Kernels kAvx512Kernels = {round_row, &Fp32::kKernel, &Int8::kKernel, &kAvx512EmulatedBf16,
                                       &kRowOps,  search_blocks};

}  // namespace woq
