// The fp32 GEMM, for every ISA: each output is one chain of fused multiply-adds of an activation with the
// dequantized weight, (code - zero) * scale, or code * scale + offset.
#pragma once

#include "cpu/panel_reader.h"

namespace woq {

static inline void prepare_fp32(const Layout& layout, const float* x, Index stride, Index rows, std::byte* out) {
  auto* blocks = reinterpret_cast<float*>(out);
  for (Index step = 0; step < layout.steps; ++step) {
    for (Index row = 0; row < rows; ++row, blocks += kStep) {
      float padded[kStep];
      std::memcpy(blocks, step_inputs(x + row * stride, step, layout.k, padded), sizeof padded);
    }
  }
}

// Emulates bf16 compute on a CPU without bf16 instructions: the same rounded activations, at the speed of fp32.
static inline void prepare_fp32_as_bf16(const Layout& layout, const float* x, Index stride, Index rows,
                                        std::byte* out) {
  prepare_fp32(layout, x, stride, rows, out);
  auto* values = reinterpret_cast<float*>(out);
  for (Index i = 0; i < layout.steps * rows * kStep; ++i) values[i] = from_bf16(to_bf16(values[i]));
}

static constexpr GemmKernel emulating_bf16(GemmKernel fp32) {
  fp32.prepare = prepare_fp32_as_bf16;
  return fp32;
}

template <class V, int TileRows, int TilePanels, int SlabSteps>
struct Fp32Gemm {
  using Floats = typename V::Floats;
  static constexpr int kDirectRows = 2;
  static constexpr bool kIsBoundByMemory = false;
  static constexpr int direct_panels(int rows) { return rows == 1 ? 2 : 1; }

  // Calls use(input, panel, weights) for each of a slab's inputs in order; `input` counts from its step's
  // start. Calls end_step() after each step.
  template <class Format, int Panels, class Reader, class Use, class EndStep>
  static WOQ_INLINE void dequantize(Reader& reader, const Slab& slab, const Use& use, const EndStep& end_step) {
    const Index span_steps = slab.layout->span_steps;
    for (Index left = slab.steps; left > 0; left -= span_steps) {
      reader.begin_span();
      Floats scales[Panels];
      Floats shifts[Panels];  // zero points or offsets
      if constexpr (!Format::kInBlocks) {
        WOQ_UNROLL for (int p = 0; p < Panels; ++p) scales[p] = reader.scales(p), shifts[p] = reader.zeros(p);
      }
      for (Index step = smaller(left, span_steps); step > 0; --step, reader.next_step(), end_step()) {
        repeat<kQuads>([&](auto quad) WOQ_LAMBDA_INLINE {
          constexpr int kQuad = decltype(quad)::kValue;
          WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
            if constexpr (Format::kInBlocks && kQuad * Format::kGroups % kQuads == 0) {
              constexpr int kGroup = kQuad * Format::kGroups / kQuads;
              scales[p] = reader.group_scales(kGroup, p);
              shifts[p] = Format::kHasOffsets ? reader.group_offsets(0, kGroup, p) : V::splat(Format::kZero);
            }
            const auto codes = reader.template quad<kQuad>(p);
            repeat<4>([&](auto byte) WOQ_LAMBDA_INLINE {
              constexpr int kByte = decltype(byte)::kValue;
              const Floats values = V::to_floats(V::template byte_of<kByte>(codes));
              use(4 * kQuad + kByte, p,
                  Format::kHasOffsets ? V::fma(values, scales[p], shifts[p]) : (values - shifts[p]) * scales[p]);
            });
          }
        });
      }
    }
  }

  template <int Rows, int Panels>
  struct Accumulators {
    Floats at[Rows][Panels];

    explicit WOQ_INLINE Accumulators(Sums sums) {
      WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
        WOQ_UNROLL for (int p = 0; p < Panels; ++p) at[r][p] = V::load(sums.data + r * sums.stride + p * kPanel);
      }
    }
    WOQ_INLINE void store(Sums sums) const {
      WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
        WOQ_UNROLL for (int p = 0; p < Panels; ++p) V::store(sums.data + r * sums.stride + p * kPanel, at[r][p]);
      }
    }
  };

  template <class Format, int Rows, int Panels, class Reader>
  static void tile(Reader reader, const Slab& slab, const std::byte* activations, Sums sums) {
    const float* x = reinterpret_cast<const float*>(activations) + slab.first_step * Rows * kStep;
    Accumulators<Rows, Panels> total(sums);
    const auto accumulate = [&](int input, int p, Floats weights) WOQ_LAMBDA_INLINE {
      WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
        total.at[r][p] = V::fma(weights, V::splat(x[r * kStep + input]), total.at[r][p]);
      }
    };
    dequantize<Format, Panels>(reader, slab, accumulate, [&]() WOQ_LAMBDA_INLINE { x += Rows * kStep; });
    total.store(sums);
  }

  // Dequantizes a slab into `scratch`, as [inputs][TilePanels][16] floats.
  static void expand(const Slab& slab, std::byte* scratch) {
    with_format(*slab.layout, [&](auto format) {
      using Format = decltype(format);
      for (Index panel = 0; panel < TilePanels; ++panel) {
        PanelReader<V, Format, 1, false> reader(slab, smaller(panel, slab.panels - 1));
        std::byte* to = scratch + panel * kLine;
        const auto store = [&](int input, int, Floats weights)
                               WOQ_LAMBDA_INLINE { V::store(to + kLine * TilePanels * input, weights); };
        dequantize<Format, 1>(reader, slab, store, [&]() WOQ_LAMBDA_INLINE { to += kStep * TilePanels * kLine; });
      }
    });
  }

  template <int Rows>
  static void multiply_rows(const float* weights, const float* x, Index steps, Sums sums) {
    Accumulators<Rows, TilePanels> total(sums);
    for (Index step = 0; step < steps; ++step, x += (Rows - 1) * kStep) {
      for (Index pair = 0; pair < kStep / 2; ++pair) {
        WOQ_UNROLL for (int i = 0; i < 2; ++i, ++x, weights += TilePanels * kPanel) {
          Floats column[TilePanels];
          WOQ_UNROLL for (int p = 0; p < TilePanels; ++p) column[p] = V::load(weights + p * kPanel);
          WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
            const Floats input = V::splat(x[r * kStep]);
            WOQ_UNROLL for (int p = 0; p < TilePanels; ++p) total.at[r][p] = V::fma(column[p], input, total.at[r][p]);
          }
        }
      }
    }
    total.store(sums);
  }

  static void multiply(const Slab& slab, const std::byte* scratch, Tile activations, Sums sums) {
    const float* x = reinterpret_cast<const float*>(activations.blocks) + slab.first_step * activations.rows * kStep;
    with_rows<TileRows>(activations.rows, [&](auto rows) {
      multiply_rows<decltype(rows)::kValue>(reinterpret_cast<const float*>(scratch), x, slab.steps, sums);
    });
  }

  static int64_t peak(Index rounds, std::byte* data) {
    const Sums sums = {reinterpret_cast<float*>(data), TilePanels * kPanel};
    Accumulators<TileRows, TilePanels> total(sums);
    const Floats factor = V::load(data);
    for (Index round = 0; round < rounds; ++round) {
      WOQ_UNROLL for (int r = 0; r < TileRows; ++r) {
        WOQ_UNROLL for (int p = 0; p < TilePanels; ++p) total.at[r][p] = V::fma(factor, factor, total.at[r][p]);
      }
    }
    total.store(sums);
    return 2 * kPanel * TileRows * TilePanels * rounds;
  }

  static constexpr GemmKernel kKernel = {.block_bytes = kStep * sizeof(float),
                                         .prepare = prepare_fp32,
                                         .direct_limit = kDirectRows,
                                         .direct_rows = kDirectRows,
                                         .direct = run_direct<V, Fp32Gemm>,
                                         .tile_rows = TileRows,
                                         .tile_panels = TilePanels,
                                         .slab_steps = SlabSteps,
                                         .scratch_bytes = kStep * kLine * TilePanels * SlabSteps,
                                         .expand = expand,
                                         .multiply = multiply,
                                         .peak = peak};
  static constexpr GemmKernel kBf16Kernel = emulating_bf16(kKernel);
};

}  // namespace woq
