// Products of float matrices, for every ISA: the two in attention, and those of unquantized layers.
#pragma once

#include "cpu/panel_reader.h"

namespace woq {

// `Accumulators` is how many vectors of sums the registers hold.
template <class V, int Accumulators>
struct DenseGemm {
  static constexpr int kRows = Accumulators >= 24 ? 8 : 6;

  template <FloatType Type>
  static WOQ_INLINE typename V::Floats load(const std::byte* at) {
    if constexpr (Type == FloatType::kFp32) return V::load(at);
    if constexpr (Type == FloatType::kByte) return V::load_u8(at) - V::splat(128);
    return Type == FloatType::kFp16 ? V::load_fp16(at) : V::load_bf16(at);
  }

  template <FloatType Type, int Rows, int Panels>
  static void tile(const DenseProduct& job, Index row, Index panel) {
    const float* x = job.x + row * job.x_stride;
    const std::byte* from = job.panels + panel * job.panel_bytes;
    float* out = job.out + row * job.out_stride + panel * kPanel;
    typename V::Floats sums[Rows][Panels];
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) { WOQ_UNROLL for (int p = 0; p < Panels; ++p) sums[r][p] = V::splat(0); }
    for (Index i = 0; i < job.k; ++i, from += job.input_bytes) {
      typename V::Floats column[Panels];
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) column[p] = load<Type>(from + p * job.panel_bytes);
      if (row == 0) {
        WOQ_UNROLL for (int p = 0; p < Panels; ++p) WOQ_PREFETCH(ahead_of(from + p * job.panel_bytes, job.next_bytes));
      }
      WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto input = V::splat(x[r * job.x_stride + i]);
        WOQ_UNROLL for (int p = 0; p < Panels; ++p) sums[r][p] = V::fma(column[p], input, sums[r][p]);
      }
    }
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) V::store(out + r * job.out_stride + p * kPanel, sums[r][p]);
    }
  }

  template <FloatType Type>
  static void run_as(const DenseProduct& job) {
    // Six rows leave enough registers for the widest tile.
    const Index most_rows = job.rows <= kRows ? kRows : 6;
    // The rows are spread evenly over the tiles.
    const Index tile_rows = ceil_div(job.rows, ceil_div(job.rows, most_rows));
    for (Index row = 0; row < job.rows; row += tile_rows) {
      with_rows<kRows>(smaller(tile_rows, job.rows - row), [&](auto rows) {
        constexpr int kTileRows = decltype(rows)::kValue;
        constexpr int kPanels = Accumulators >= 4 * kTileRows ? 4 : Accumulators >= 2 * kTileRows ? 2 : 1;
        Index panel = 0;
        for (; panel + kPanels <= job.panel_count; panel += kPanels) tile<Type, kTileRows, kPanels>(job, row, panel);
        for (; panel < job.panel_count; ++panel) tile<Type, kTileRows, 1>(job, row, panel);
      });
    }
  }

  static void run(const DenseProduct& job) {
    if (job.type == FloatType::kFp32) return run_as<FloatType::kFp32>(job);
    if (job.type == FloatType::kByte) return run_as<FloatType::kByte>(job);
    job.type == FloatType::kFp16 ? run_as<FloatType::kFp16>(job) : run_as<FloatType::kBf16>(job);
  }
};

}  // namespace woq
