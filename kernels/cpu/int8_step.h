// The exact integer dot products of one step, for every row and panel of a tile of gemm_int8.h.
#pragma once

#include <type_traits>

#include "cpu/int8_blocks.h"
#include "cpu/int8_slab.h"

namespace woq {

// The quads of a step that make one dot product, whose codes have `Bits` bits: all of them, or one of `Parts` runs.
template <int Bits, int Parts = 1, int Number = 0, bool HasStart = false>
struct StepPart {
  static constexpr int kBits = Bits;
  static constexpr int kCount = kQuads / Parts;
  static constexpr int kFirst = Number * kCount;
  static_assert(Bits < 8 || Parts == 1, "8-bit codes may need sum(a), which is only kept for a whole step");

  // Returns the integer at which the dot product starts.
  static WOQ_INLINE int32_t start(const Int8Block& block) {
    if constexpr (!HasStart) return 0;
    return Bits == 8 ? block.centring : block.starts[Number];
  }
};

// A step, from an ISA's dot product of a quad with four activations. After start(first), up to eight add() calls and
// finish(first), each lane of a `Dot<Bits>` holds `first` plus the product of its unsigned codes with a block's signed
// activations. `WordBits` is that of round_for_blocks.
template <class V, template <int> class Dot, int WordBits = 0>
struct DotStep {
  using Block = Int8Block;
  static constexpr Index kLines = kQuads;
  static constexpr auto kPrepare = prepare_int8<V, WordBits>;

  static bool suits_this_cpu() { return true; }
  template <class Format>
  static constexpr bool kTakes = true;  // whether the step can multiply a `Width` or a `Coded`

  // Only in Q3_K does a value times its multiple fit a byte. Folding pays if 8-bit codes are as fast as narrow ones.
  template <class Format>
  using Expanded = std::conditional_t<WordBits == 0 && Format::kInBlocks && Format::kValueBits == 3, Folded, Format>;

  // A 16-bit word holds the products of only half a step, if values have more than four bits.
  template <class Format>
  static constexpr int kParts = Format::kValueBits > 4 && Format::kValueBits <= WordBits ? 2 : Format::kGroups;

  // Calls append(line) for each of the step's lines.
  template <class Format, class Reader, class Append>
  static WOQ_INLINE void expand(const Reader& weights, const Append& append) {
    repeat<kQuads>([&](auto quad) WOQ_LAMBDA_INLINE {
      constexpr int kQuad = decltype(quad)::kValue;
      const auto codes = weights.template quad<kQuad>(0);
      if constexpr (std::is_same_v<Expanded<Format>, Format>) {
        append(codes);
      } else {
        // The bytes are 128 - (code - 4) * multiple, from 0 to 252. Since each is in range, their borrows cancel.
        const auto products = (codes - V::splat_int(0x04040404)) * weights.multiples(kQuad / 4, 0);
        append(V::splat_int(static_cast<int32_t>(0x80808080U)) - products);
      }
    });
  }

  // Calls use(row, panel, products) for each row and panel of the tile.
  template <class Part, int Rows, int Panels, class Reader, class Use>
  static WOQ_INLINE void run(const Reader& weights, const Block* blocks, const Use& use) {
    using D = Dot<Part::kBits>;
    typename D::Sum dots[Rows][Panels];
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) dots[r][p] = D::start(Part::start(blocks[r]), blocks[r].centring);
    }
    repeat<Part::kCount>(
        [&](auto quad) WOQ_LAMBDA_INLINE { add<D, Part::kFirst + decltype(quad)::kValue>(dots, weights, blocks); });
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) use(r, p, D::finish(dots[r][p], Part::start(blocks[r])));
    }
  }

  // Returns the integer at which a panel's total starts, for the next `steps` steps of a GGUF type.
  template <class Reader>
  static WOQ_INLINE typename V::Ints first_total(const Reader& /*weights*/, Index /*steps*/, Index /*panel*/) {
    return V::splat_int(0);
  }

  // Adds a step of folded values to `totals`. `Self` is this step, or one that replaces its `run`.
  template <class Self, int Rows, int Panels, class Reader>
  static WOQ_INLINE void add_folded(const Reader& weights, const Block* blocks,
                                    typename V::Ints (&totals)[Rows][Panels]) {
    Self::template run<StepPart<8, 1, 0, true>, Rows, Panels>(
        weights, blocks, [&](int r, int p, auto dots) WOQ_LAMBDA_INLINE { totals[r][p] = totals[r][p] - dots; });
  }

  template <class D, Index Quad, int Rows, int Panels, class Reader>
  static WOQ_INLINE void add(typename D::Sum (&dots)[Rows][Panels], const Reader& weights, const Block* blocks) {
    typename D::Codes codes[Panels];
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        if (r == 0) codes[p] = D::codes(weights.template quad<Quad>(p));
        D::add(dots[r][p], codes[p], blocks[r].values + 4 * Quad);
      }
    }
  }

  template <int Rows, int Panels>
  static int64_t peak(Index rounds, std::byte* data) {
    using D = Dot<4>;
    typename D::Sum dots[Rows][Panels] = {};
    for (Index round = 0; round < rounds; ++round) {
      const std::byte* at = data + (round & 1) * kLine;
      repeat<kQuads>([&](auto quad) WOQ_LAMBDA_INLINE {
        add<D, decltype(quad)::kValue>(dots, ExpandedReader<V, Panels>{at}, reinterpret_cast<const Block*>(at));
      });
    }
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p)
          V::store_ints(data + (r * Panels + p) * kLine, D::finish(dots[r][p], 0));
    }
    return 2 * kPanel * kStep * Rows * Panels * rounds;
  }
};

}  // namespace woq
