// The int8 GEMM, for every ISA.
//
// Activations are symmetric int8 values a, with one scale d for each block of 32. With unsigned codes u, a
// span adds  scale * (sum over its blocks of d * dot(u, a)  -  zero * t),  where t = sum of d * sum(a).
// The zero point is data, so sym and asym run the same instructions, and negative scales need no care.
#pragma once

#include "cpu/panel_reader.h"

namespace woq {

struct Int8Block {
  int8_t values[kStep];
  float scale;      // d
  int32_t sum;      // sum(a), for dot products that need signed codes
  float zero_term;  // -t, in a span's first block
};

template <class V>
static void prepare_int8(const Layout& layout, const float* x, Index stride, Index rows, std::byte* out) {
  constexpr float kTiny = 0x1p-120F;  // below this 127 / largest overflows
  auto* blocks = reinterpret_cast<Int8Block*>(out);
  for (Index row = 0; row < rows; ++row) {
    for (Index first = 0; first < layout.steps; first += layout.span_steps) {
      float total = 0;
      for (Index step = first; step < smaller(first + layout.span_steps, layout.steps); ++step) {
        float padded[kStep];
        const float* inputs = step_inputs(x + row * stride, step, layout.k, padded);
        const float largest = V::largest_magnitude(inputs);
        Int8Block& block = blocks[step * rows + row];
        block.scale = largest / 127;  // NaN and infinity reach the output through this
        if (largest >= kTiny && bits_of(largest) < kInfinityBits) {
          block.sum = V::store_int8(inputs, 127 / largest, block.values);
        } else {
          block.sum = 0;
          std::memset(block.values, 0, sizeof block.values);
        }
        total += block.scale * static_cast<float>(block.sum);
      }
      blocks[first * rows + row].zero_term = -total;
    }
  }
}

// Reads what expand_int8 wrote: the packed layout again, with a byte for each code, floats for scales and
// zero points, and the panels interleaved line by line.
template <class V, int Panels>
struct ExpandedReader {
  const std::byte* at;
  const std::byte* header = nullptr;

  WOQ_INLINE void begin_span() {
    header = at;
    at += 2 * kLine * Panels;
  }
  WOQ_INLINE void next_step() { at += kQuads * kLine * Panels; }
  [[nodiscard]] WOQ_INLINE auto scales(Index panel) const { return V::load(header + panel * kLine); }
  [[nodiscard]] WOQ_INLINE auto zeros(Index panel) const { return V::load(header + (Panels + panel) * kLine); }
  template <int Q>
  [[nodiscard]] WOQ_INLINE auto quad(Index panel) const {
    return V::load_ints(at + (Index{Q} * Panels + panel) * kLine);
  }
};

template <class V, int Panels>
static void expand_int8(const Slab& slab, std::byte* scratch) {
  with_width(slab.layout->bits, [&](auto width) {
    for (Index panel = 0; panel < Panels; ++panel) {
      // At the matrix's edge the last panel repeats, and the driver drops those sums.
      PanelReader<V, decltype(width)::kBits, 1> reader(slab, smaller(panel, slab.panels - 1));
      std::byte* to = scratch + panel * kLine;
      for (Index left = slab.steps; left > 0; left -= slab.layout->span_steps) {
        reader.begin_span();
        V::store(to, reader.scales(0));
        V::store(to + Panels * kLine, reader.zeros(0));
        to += 2 * kLine * Panels;
        for (Index step = smaller(left, slab.layout->span_steps); step > 0; --step, reader.next_step()) {
          repeat<kQuads>([&](auto quad) WOQ_LAMBDA_INLINE {
            V::store_ints(to, reader.template quad<decltype(quad)::kValue>(0));
            to += Panels * kLine;
          });
        }
      }
    }
  });
}

// `Dot<Wide>` is the ISA's dot product of a quad with four activations; Wide means that codes use all 8 bits.
// After start(), eight add() calls and finish(), each lane holds the exact dot product of its 32 unsigned
// codes with a block's 32 signed activations.
template <class V, template <bool> class Dot, int TileRows, int TilePanels, int SlabSteps>
struct Int8Gemm {
  static constexpr int kDirectRows = 4;
  static constexpr int kGemvPanels = 1;

  template <int Bits, int Rows, int Panels, class Reader>
  static void tile(Reader weights, const Slab& slab, const std::byte* activations, Sums sums) {
    using D = Dot<Bits == 8>;
    const Index span_steps = slab.layout->span_steps;
    const Int8Block* blocks = reinterpret_cast<const Int8Block*>(activations) + slab.first_step * Rows;
    for (Index left = slab.steps; left > 0; left -= span_steps) {
      weights.begin_span();
      typename V::Floats span[Rows][Panels];
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        const auto zeros = weights.zeros(p);
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) span[r][p] = zeros * V::splat(blocks[r].zero_term);
      }
      for (Index step = smaller(left, span_steps); step > 0; --step, weights.next_step(), blocks += Rows) {
        typename D::Sum dots[Rows][Panels];
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
          WOQ_UNROLL for (int p = 0; p < Panels; ++p) dots[r][p] = D::start(blocks[r].sum);
        }
        repeat<kQuads>([&](auto quad) WOQ_LAMBDA_INLINE {
          constexpr Index kQuad = decltype(quad)::kValue;
          typename D::Codes codes[Panels];
          WOQ_UNROLL for (int p = 0; p < Panels; ++p) codes[p] = D::codes(weights.template quad<kQuad>(p));
          WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
            const auto four = read_as<int32_t>(blocks[r].values + 4 * kQuad);
            WOQ_UNROLL for (int p = 0; p < Panels; ++p) D::add(dots[r][p], codes[p], four);
          }
        });
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
          const auto scale = V::splat(blocks[r].scale);
          WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
            span[r][p] = V::fma(V::to_floats(D::finish(dots[r][p])), scale, span[r][p]);
          }
        }
      }
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        const auto scales = weights.scales(p);
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
          float* at = sums.data + r * sums.stride + p * kPanel;
          V::store(at, V::fma(span[r][p], scales, V::load(at)));
        }
      }
    }
  }

  static void multiply(const Slab& slab, const std::byte* scratch, Tile activations, Sums sums) {
    with_rows<TileRows>(activations.rows, [&](auto rows) {
      constexpr int kRows = decltype(rows)::kValue;
      const ExpandedReader<V, TilePanels> reader{scratch};
      if (slab.layout->bits == 8) {
        tile<8, kRows, TilePanels>(reader, slab, activations.blocks, sums);
      } else {
        tile<4, kRows, TilePanels>(reader, slab, activations.blocks, sums);
      }
    });
  }

  static constexpr GemmKernel kKernel = {.block_bytes = sizeof(Int8Block),
                                         .prepare = prepare_int8<V>,
                                         .direct_limit = 8,
                                         .direct_rows = kDirectRows,
                                         .direct = run_direct<V, Int8Gemm>,
                                         .tile_rows = TileRows,
                                         .tile_panels = TilePanels,
                                         .slab_steps = SlabSteps,
                                         .scratch_bytes = (kQuads + 2) * kLine * TilePanels * SlabSteps,
                                         .expand = expand_int8<V, TilePanels>,
                                         .multiply = multiply};
};

}  // namespace woq
