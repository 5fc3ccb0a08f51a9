// A step of int8_step.h for values of up to four bits on AVX512-VNNI, by the inner product of step_winograd.h.
//
// Here the sums of a weight and an activation are bytes, which is why `int8_limit` leaves room for them. With that
// limit L, one sum is unsigned, w0 + (a1 + L), and the other signed, w1 + (a0 + L - 128). So two quads take one dot
// product and two additions. AMD's CPUs add on four pipes and multiply on two, so there that is less work.
#pragma once

#include "base/cpu_features.h"
#include "cpu/dot_avx512_vnni.h"

namespace woq {
namespace {

struct WinogradByteStep : VnniStep {
  using V = Avx512;
  // The last line is minus the weights' own term: what the products are if all activations are 0. For a checkpoint,
  // kMagic is added to it, and it is where a dot product starts. For a GGUF type it is multiplied by the multiple.
  static constexpr Index kLines = kQuads + 1;
  // These are the bits of 1.5 * 2^23. A small integer that is added to them is added to that float too.
  static constexpr int32_t kMagic = 0x4b400000;

  static bool suits_this_cpu() { return cpu_is_amd(); }
  template <class Format>
  static constexpr bool kTakes = leaves_room<Format>();
  template <class Format>
  using Expanded = Format;

  // For a checkpoint, a block's `centring` is kMagic plus the activations' own term. Subtracting it as a float also
  // takes the place of a conversion. For a GGUF type it is minus that term, and is where a dot product starts.
  struct Dots {
    V::Ints biased;
    const Block& block;
    [[nodiscard]] WOQ_INLINE V::Floats floats() const {
      return V::Floats{_mm512_castsi512_ps(biased.all)} - V::splat(read_as<float>(&block.centring));
    }
  };

  static void prepare(const Layout& layout, const float* x, Index stride, Index rows, std::byte* out) {
    prepare_int8<V>(layout, x, stride, rows, out);
    const int limit = layout.int8_limit;
    const __m256i biases = _mm256_blend_epi32(_mm256_set1_epi8(static_cast<char>(limit - 128)),
                                              _mm256_set1_epi8(static_cast<char>(limit)), 0xaa);
    for (Index i = 0; i < layout.steps * rows; ++i) {
      Block& block = reinterpret_cast<Block*>(out)[i];
      auto* values = reinterpret_cast<__m256i*>(block.values);
      const __m256i biased = _mm256_add_epi8(_mm256_loadu_si256(values), biases);
      _mm256_storeu_si256(values, biased);
      // Every second lane is zero.
      const __m256i eight = _mm256_dpbusd_epi32(_mm256_setzero_si256(), _mm256_srli_epi64(biased, 32), biased);
      const __m128i four = _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
      const int32_t own =
          _mm_cvtsi128_si32(four) + _mm_extract_epi32(four, 2) - int32_t{kStep} / 2 * limit * (limit - 128);
      block.centring = layout.format == nullptr ? kMagic + own : -own;
    }
  }
  static constexpr auto kPrepare = prepare;

  // Returns `sum` plus the products of (w0 + a1) and (w1 + a0).
  static WOQ_INLINE V::Ints add_pair(V::Ints sum, V::Ints w0, V::Ints w1, __m512i a0, __m512i a1) {
    return V::in_registers({_mm512_dpbusd_epi32(sum.all, _mm512_add_epi8(w0.all, a1), _mm512_add_epi8(w1.all, a0))});
  }

  template <class Format, class Reader, class Append>
  static WOQ_INLINE void expand(const Reader& weights, const Append& append) {
    constexpr int kLimit = int8_limit(Format::kValueBits);
    V::Ints own = V::splat_int(0);
    repeat<kQuads / 2>([&](auto pair) WOQ_LAMBDA_INLINE {
      const V::Ints w0 = weights.template quad<2 * decltype(pair)::kValue>(0);
      const V::Ints w1 = weights.template quad<2 * decltype(pair)::kValue + 1>(0);
      append(w0);
      append(w1);
      own = add_pair(own, w0, w1, _mm512_set1_epi8(kLimit - 128), _mm512_set1_epi8(kLimit));
    });
    if constexpr (Format::kInBlocks) {
      append((V::splat_int(0) - own) * weights.multiples(0, 0));
    } else {
      append(V::splat_int(kMagic) - own);
    }
  }

  template <class Reader>
  static WOQ_INLINE V::Ints first_total(Reader weights, Index steps, Index panel) {
    V::Ints total = V::splat_int(0);
    for (; steps > 0; --steps, weights.next_step()) total = total + weights.template quad<kQuads>(panel);
    return total;
  }

  template <class Part, int Rows, int Panels, class Reader, class Use>
  static WOQ_INLINE void run(const Reader& weights, const Block* blocks, const Use& use) {
    constexpr bool kInBlocks = requires { weights.multiples(0, 0); };
    V::Ints dots[Rows][Panels];
    repeat<kQuads / 2>([&](auto pair) WOQ_LAMBDA_INLINE {
      constexpr Index kQuad = 2 * decltype(pair)::kValue;
      V::Ints w0[Panels], w1[Panels];
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        w0[p] = V::in_registers(weights.template quad<kQuad>(p));
        w1[p] = V::in_registers(weights.template quad<kQuad + 1>(p));
      }
      WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
        const __m512i a0 = V::splat_quad(blocks[r].values + 4 * kQuad);
        const __m512i a1 = V::splat_quad(blocks[r].values + 4 * kQuad + 4);
        WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
          if (kQuad == 0) dots[r][p] = kInBlocks ? V::splat_int(blocks[r].centring) : weights.template quad<kQuads>(p);
          dots[r][p] = add_pair(dots[r][p], w0[p], w1[p], a0, a1);
        }
      }
    });
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        if constexpr (kInBlocks) {
          use(r, p, dots[r][p]);
        } else {
          use(r, p, Dots{dots[r][p], blocks[r]});
        }
      }
    }
  }
};

}  // namespace
}  // namespace woq
