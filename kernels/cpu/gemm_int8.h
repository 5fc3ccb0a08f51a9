// The int8 GEMM, for every ISA.
//
// Activations are symmetric int8 values a, with one scale d for each block of 32. With unsigned codes u, a
// span adds  scale * (sum over its blocks of d * dot(u, a)  -  zero * t),  where t = sum of d * sum(a).
// The zero point is data, so sym and asym do the same arithmetic, and negative scales need no care.
//
// With a GGUF type, `shared_steps` blocks have one d, and together they add
// d * (block's scale * I  +  sum over their groups of  offset * sum(a)),  where
// I = sum over their groups of  multiple * (dot(u, a) - zero * sum(a)).
// I is an exact integer, so each ISA is free to reach it in its own way. The zero is a constant of the type, so its
// term is the integer at which a dot product starts, and costs nothing.
#pragma once

#include "cpu/int8_step.h"

namespace woq {

// `TileStep` serves the large-M path, where an ISA may have a better instruction than `DirectStep`'s. That
// path takes values of up to `MostBits` bits.
template <class V, class DirectStep, int TileRows, int TilePanels, int SlabSteps, class TileStep = DirectStep,
          int MostBits = 8>
struct Int8Gemm {
  static constexpr bool kHasRoom = TileRows * TilePanels >= 12;  // whether the ISA has registers for larger tiles
  static constexpr int kDirectRows = kHasRoom ? 8 : 4;
  static constexpr bool kIsBoundByMemory = true;
  static constexpr int direct_panels(int rows) { return rows == 1 ? 3 : !kHasRoom ? 1 : rows <= 4 ? 3 : 2; }

  // A step may have its own way to convert its products.
  template <class Dots>
  static WOQ_INLINE typename V::Floats floats(const Dots& dots) {
    if constexpr (requires { dots.floats(); }) {
      return dots.floats();
    } else {
      return V::to_floats(dots);
    }
  }

  // The tile body for groups of 32. A span is then one step and needs no accumulators of its own, so the totals stay in
  // registers if there are enough.
  template <int Bits, int Rows, int Panels, class Step, class Reader, class Block>
  static WOQ_INLINE void tile_of_steps(Reader weights, Index steps, const Block* blocks, Sums sums) {
    constexpr int kHeld = kHasRoom && Rows * Panels <= 12 ? Rows * Panels : 0;
    typename V::Floats totals[Rows * Panels];
    const auto at = [&](int i) WOQ_LAMBDA_INLINE { return sums.data + i / Panels * sums.stride + i % Panels * kPanel; };
    WOQ_UNROLL for (int i = 0; i < kHeld; ++i) totals[i] = V::load(at(i));
    for (; steps > 0; --steps, weights.next_step(), blocks += Rows) {
      weights.begin_span();
      typename V::Floats scales[Panels];
      decltype(weights.zero_factors(0)) zeros[Panels];
      Step::template run<StepPart<Bits>, Rows, Panels>(weights, blocks, [&](int r, int p, auto dots) WOQ_LAMBDA_INLINE {
        if (r == 0) scales[p] = weights.scales(p), zeros[p] = weights.zero_factors(p);
        const auto offset = zeros[p] * V::splat(blocks[r].zero_term);
        const auto span = V::fma(floats(dots), V::splat(blocks[r].scale), offset);
        const int i = r * Panels + p;
        if constexpr (kHeld > 0) {
          totals[i] = V::fma(span, scales[p], totals[i]);
        } else {
          V::store(at(i), V::fma(span, scales[p], V::load(at(i))));
        }
      });
    }
    WOQ_UNROLL for (int i = 0; i < kHeld; ++i) V::store(at(i), totals[i]);
  }

  // The tile body for longer groups.
  template <int Bits, int Rows, int Panels, class Step, class Reader, class Block>
  static WOQ_INLINE void tile_of_spans(Reader weights, const Slab& slab, const Block* blocks, Sums sums) {
    const Index span_steps = slab.layout->span_steps;
    const auto add_span = [&](int r, int p, typename V::Floats span, typename V::Floats scales) WOQ_LAMBDA_INLINE {
      float* at = sums.data + r * sums.stride + p * kPanel;
      V::store(at, V::fma(span, scales, V::load(at)));
    };
    for (Index left = slab.steps; left > 0; left -= span_steps) {
      weights.begin_span();
      typename V::Floats span[Rows][Panels];
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        const auto zeros = weights.zero_factors(p);
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) span[r][p] = zeros * V::splat(blocks[r].zero_term);
      }
      for (Index step = smaller(left, span_steps); step > 0; --step, weights.next_step(), blocks += Rows) {
        Step::template run<StepPart<Bits>, Rows, Panels>(
            weights, blocks, [&](int r, int p, auto dots) WOQ_LAMBDA_INLINE {
              span[r][p] = V::fma(floats(dots), V::splat(blocks[r].scale), span[r][p]);
            });
      }
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        const auto scales = weights.scales(p);
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) add_span(r, p, span[r][p], scales);
      }
    }
  }

  // Adds one step of a GGUF type to `totals`.
  template <class Format, class Step, int Rows, int Panels, class Reader, class Block>
  static WOQ_INLINE void add_step(const Reader& weights, const Block* blocks,
                                  typename V::Ints (&totals)[Rows][Panels]) {
    if constexpr (std::is_same_v<Format, Folded>) {
      Step::template add_folded<Step>(weights, blocks, totals);
    } else {
      constexpr int kParts = Step::template kParts<Format>;
      repeat<kParts>([&](auto number) WOQ_LAMBDA_INLINE {
        constexpr int kNumber = decltype(number)::kValue;
        using Part = StepPart<Format::kValueBits, kParts, kNumber, !Format::kHasOffsets>;
        typename V::Ints multiples[Panels];
        Step::template run<Part, Rows, Panels>(weights, blocks, [&](int r, int p, auto dots) WOQ_LAMBDA_INLINE {
          if (r == 0) multiples[p] = weights.multiples(kNumber * Format::kGroups / kParts, p);
          totals[r][p] = totals[r][p] + dots * multiples[p];
          if constexpr (kHasRoom) totals[r][p] = V::in_registers(totals[r][p]);
        });
      });
    }
  }

  // The tile body for a GGUF type.
  template <class Format, int Rows, int Panels, class Step, class Reader, class Block>
  static WOQ_INLINE void tile_of_blocks(Reader weights, const Slab& slab, const Block* blocks, Sums sums) {
    const Index shared_steps = slab.layout->shared_steps;
    const Index within_span = slab.layout->span_steps - 1;
    const Index steps = slab.steps;
    for (Index first = 0; first < steps; first += shared_steps) {
      if ((first & within_span) == 0) weights.begin_span();
      typename V::Ints totals[Rows][Panels];
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        const auto first_total = Step::first_total(weights, shared_steps, p);
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) totals[r][p] = first_total;
      }
      Index left = shared_steps;
      do {
        add_step<Format, Step>(weights, blocks, totals);
        weights.next_step();
        blocks += Rows;
      } while (--left > 0);
      typename V::Floats shared[Rows][Panels];
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        const auto scales = weights.block_scales(p);
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) shared[r][p] = V::to_floats(totals[r][p]) * scales;
      }
      if constexpr (Format::kHasOffsets) add_offsets<Format>(weights, blocks, shared_steps, shared);
      WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto scale = V::splat(blocks[r - Rows].scale);
        WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
          float* at = sums.data + r * sums.stride + p * kPanel;
          V::store(at, V::fma(shared[r][p], scale, V::load(at)));
        }
      }
    }
  }

  // Adds the offsets' terms of the `steps` steps before the current one.
  template <class Format, int Rows, int Panels, class Reader, class Block>
  static WOQ_INLINE void add_offsets(const Reader& weights, const Block* blocks, Index steps,
                                     typename V::Floats (&shared)[Rows][Panels]) {
    Index step = -steps;
    do {
      WOQ_UNROLL for (int i = 0; i < Format::kGroups * Panels; ++i) {
        const int group = i / Panels;
        const int p = i % Panels;
        const auto offsets = weights.group_offsets(step, group, p);
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
          shared[r][p] = V::fma(offsets, V::splat(blocks[step * Rows + r].group_sums[group]), shared[r][p]);
        }
      }
    } while (++step < 0);
  }

  template <class Format, int Rows, int Panels, class Step = DirectStep, class Reader>
  static void tile(Reader weights, const Slab& slab, const std::byte* activations, Sums sums) {
    const auto* blocks = reinterpret_cast<const typename Step::Block*>(activations) + slab.first_step * Rows;
    if constexpr (Format::kInBlocks) {
      tile_of_blocks<Format, Rows, Panels, Step>(weights, slab, blocks, sums);
    } else if (slab.layout->span_steps == 1) {
      tile_of_steps<Format::kBits, Rows, Panels, Step>(weights, slab.steps, blocks, sums);
    } else {
      tile_of_spans<Format::kBits, Rows, Panels, Step>(weights, slab, blocks, sums);
    }
  }

  template <class Format, int Rows>
  static void multiply_as(const Slab& slab, const std::byte* scratch, const std::byte* activations, Sums sums) {
    constexpr Index kLines = TileStep::kLines;
    if constexpr (Format::kInBlocks) {
      using Expanded = typename TileStep::template Expanded<Format>;
      const ExpandedBlockReader<V, Expanded, TilePanels, kLines> weights = {{scratch}};
      tile<Expanded, Rows, TilePanels, TileStep>(weights, slab, activations, sums);
    } else {
      const auto run = [&](auto weights) {
        tile<Width<larger(Format::kBits, 4)>, Rows, TilePanels, TileStep>(weights, slab, activations, sums);
      };
      // Only a tile of several panels gains enough to repay compiling a second body for symmetric weights.
      slab.layout->has_zeros ? run(ExpandedReader<V, TilePanels, kLines>{scratch})
                             : run(ExpandedReader<V, TilePanels, kLines, (TilePanels > 1)>{scratch});
    }
  }

  static void multiply(const Slab& slab, const std::byte* scratch, Tile activations, Sums sums) {
    with_format(*slab.layout, [&](auto format) {
      using Format = decltype(format);
      if constexpr (TileStep::template kTakes<Format> && Format::kValueBits <= MostBits) {
        with_rows<TileRows>(activations.rows, [&](auto rows) {
          multiply_as<Format, decltype(rows)::kValue>(slab, scratch, activations.blocks, sums);
        });
      }
    });
  }

  static bool suits(const Layout& layout) {
    bool takes = false;
    with_format(layout, [&](auto format) { takes = TileStep::template kTakes<decltype(format)>; });
    return takes && TileStep::suits_this_cpu();
  }

  // Returns a kernel that has only the tiled path.
  static constexpr GemmKernel tiled() {
    return {.block_bytes = sizeof(typename TileStep::Block),
            .prepare = TileStep::kPrepare,
            .direct_limit = 0,
            .direct_rows = 0,
            .direct = nullptr,
            .tile_rows = TileRows,
            .tile_panels = TilePanels,
            .slab_steps = SlabSteps,
            .scratch_bytes =
                (TileStep::kLines + 2 * kMaxGroups + 1) * kLine * TilePanels * round_up(SlabSteps, kMaxSpanSteps),
            .expand = expand_int8<V, TileStep, TilePanels>,
            .multiply = multiply,
            .block_rows = kHasRoom ? 256 : kBlockRows,
            .suits = suits};
  }

  static constexpr GemmKernel whole(const GemmKernel* faster_tiles = nullptr) {
    GemmKernel kernel = tiled();
    kernel.direct_limit = Index{2} * kDirectRows;  // The second pass finds the weights in the L2 cache.
    kernel.direct_rows = kDirectRows;
    kernel.direct = run_direct<V, Int8Gemm>;
    kernel.peak = TileStep::template peak<TileRows, TilePanels>;
    kernel.faster_tiles = faster_tiles;
    return kernel;
  }
};

template <class Gemm>
constexpr GemmKernel kInt8Kernel = Gemm::whole();

}  // namespace woq
