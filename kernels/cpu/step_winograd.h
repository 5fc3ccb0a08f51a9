// A step of int8_step.h for wide values on AVX2, by Winograd's inner product (1968):
//
//   w0 * a0 + w1 * a1  =  (w0 + a1) * (w1 + a0)  -  w0 * w1  -  a0 * a1
//
// The last two terms are computed once for all rows and once for all outputs. So a quad takes one multiplication of
// 16-bit words and three additions, which suits CPUs that add on more ports than they multiply on. Words also have
// room for a GGUF type's multiples. Everything is exact modulo 2^32.
#pragma once

#include "cpu/gemm_int8.h"
#include "cpu/vec_avx2.h"

namespace woq {
namespace {

template <class DirectStep>
struct WinogradStep : DirectStep {
  using V = Avx2;
  // A quad's values are the words a1, a3, a0, a2. `centring` is minus the sum of their products in pairs.
  using Block = Int8BlockOf<2 * kStep>;
  // A quad's lines are the words w0, w2 and w1, w3. The last line is minus the sum of their products in pairs.
  static constexpr Index kLines = 2 * kQuads + 1;

  template <class Format>
  static constexpr bool kTakes = Format::kValueBits >= kWideBits;
  template <class Format>
  using Expanded = Folded;

  static void prepare(const Layout& layout, const float* x, Index stride, Index rows, std::byte* out) {
    prepare_int8<V, 0, Block>(layout, x, stride, rows, out);
    const __m256i order = _mm256_broadcastsi128_si256(_mm_setr_epi32(0x07060302, 0x05040100, 0x0f0e0b0a, 0x0d0c0908));
    for (Index i = 0; i < layout.steps * rows; ++i) {
      Block& block = reinterpret_cast<Block*>(out)[i];
      const auto widen = [&](int half) WOQ_LAMBDA_INLINE {
        const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(block.values) + half);
        return _mm256_shuffle_epi8(_mm256_cvtepi8_epi16(bytes), order);
      };
      const V::Ints words = {widen(0), widen(1)};
      V::store_ints(block.values, words);
      const V::Ints own = V::dot_words(words, {_mm256_srli_epi64(words.low, 32), _mm256_srli_epi64(words.high, 32)});
      const __m256i eight = _mm256_add_epi32(own.low, own.high);  // Every second lane is zero.
      const __m128i four = _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
      block.centring = -_mm_cvtsi128_si32(four) - _mm_extract_epi32(four, 2);
    }
  }
  static constexpr auto kPrepare = prepare;

  template <class Format, class Reader, class Append>
  static WOQ_INLINE void expand(const Reader& weights, const Append& append) {
    V::Ints own = V::splat_int(0);
    V::Ints factors = {};  // the group's multiple, in both words
    const auto words = [&](V::Ints bytes) WOQ_LAMBDA_INLINE {
      V::Ints values = bytes & 0x00ff00ffU;
      if constexpr (Format::kInBlocks) {
        values = V::add_words(values, V::repeat_low_word(V::splat_int(-Format::kZero)));
        values = {_mm256_mullo_epi16(values.low, factors.low), _mm256_mullo_epi16(values.high, factors.high)};
      }
      append(values);
      return values;
    };
    repeat<kQuads>([&](auto quad) WOQ_LAMBDA_INLINE {
      constexpr int kQuad = decltype(quad)::kValue;
      if constexpr (Format::kInBlocks && kQuad * Format::kGroups % kQuads == 0) {
        factors = V::repeat_low_word(weights.multiples(kQuad * Format::kGroups / kQuads, 0));
      }
      const V::Ints codes = weights.template quad<kQuad>(0);
      const V::Ints even = words(codes);
      own = own - V::dot_words(even, words(codes >> 8));
    });
    append(own);
  }

  template <class Part, int Rows, int Panels, class Reader, class Use>
  static WOQ_INLINE void run(const Reader& weights, const Block* blocks, const Use& use) {
    V::Ints dots[Rows][Panels] = {};
    add_folded<WinogradStep>(weights, blocks, dots);
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) use(r, 0, dots[r][0]);
  }

  template <class Self, int Rows, class Reader>
  static WOQ_INLINE void add_folded(const Reader& weights, const Block* blocks, V::Ints (&totals)[Rows][1]) {
    const auto splat = [](const void* words) WOQ_LAMBDA_INLINE {
      const __m256i lanes = V::splat_quad(words);
      return V::Ints{lanes, lanes};
    };
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      totals[r][0] = V::in_registers(totals[r][0] + weights.template quad<2 * kQuads>(0) + splat(&blocks[r].centring));
    }
    repeat<kQuads>([&](auto quad) WOQ_LAMBDA_INLINE {
      constexpr Index kQuad = decltype(quad)::kValue;
      const V::Ints even = V::in_registers(weights.template quad<2 * kQuad>(0));
      const V::Ints odd = V::in_registers(weights.template quad<2 * kQuad + 1>(0));
      WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
        const int8_t* words = blocks[r].values + 8 * kQuad;
        const V::Ints products = V::dot_words(V::add_words(even, splat(words)), V::add_words(odd, splat(words + 4)));
        totals[r][0] = V::in_registers(totals[r][0] + products);
      }
    });
  }
};

}  // namespace
}  // namespace woq
