// The 16-bit product of solve/solver_kernels.h, for any ISA with a multiply-add of int16 pairs.
#pragma once

#include "cpu/panel_reader.h"
#include "cpu/row_ops.h"
#include "solve/solver_kernels.h"

namespace woq {

// `Pairs::add(sum, lanes, pair)` adds the dot product of each lane's pair with `pair`. The sums of `Rows` rows
// and `Panels` panels fit in registers.
template <class V, class Pairs, int Rows, int Panels>
struct Int16Product {
  static constexpr float kLength = 32700;  // each lane's L2 norm after scaling; rounding adds at most 8

  // The 1e-17 keeps the scale large enough for values whose squares underflow.
  static WOQ_INLINE float scale_for(float squares) { return (sqrtf(squares) + 1e-17F) / kLength; }
  static WOQ_INLINE uint32_t rounded(float value) { return bits_of(value + 0x1.8p23F) & 0xffffU; }

  static void pack_across(const Strided& values, float* __restrict scales, uint32_t* __restrict pairs) {
    float factors[kPanel] = {};
    for (Index i = 0; i < values.depth; ++i) {
      const float* x = values.data + i * values.depth_stride;
      WOQ_NO_UNROLL for (Index lane = 0; lane < kPanel; ++lane) factors[lane] += x[lane] * x[lane];
    }
    for (Index lane = 0; lane < kPanel; ++lane) {
      scales[lane] = scale_for(factors[lane]);
      factors[lane] = 1 / scales[lane];
    }
    for (Index i = 0; i < values.depth; i += 2, pairs += kPanel) {
      const float* x = values.data + i * values.depth_stride;
      const float* y = x + values.depth_stride;
      WOQ_NO_UNROLL for (Index lane = 0; lane < kPanel; ++lane) {
        pairs[lane] = rounded(x[lane] * factors[lane]) | rounded(y[lane] * factors[lane]) << 16;
      }
    }
  }

  static void pack_along(const Strided& values, float* __restrict scales, uint32_t* __restrict pairs) {
    for (Index lane = 0; lane < kPanel; ++lane) {
      float gathered[kPieceDepth];
      const float* x = values.data + smaller(lane, values.lanes - 1) * values.lane_stride;
      if (values.depth_stride != 1) {
        for (Index i = 0; i < values.depth; ++i) gathered[i] = x[i * values.depth_stride];
        x = gathered;
      }
      scales[lane] = scale_for(sum_of(values.depth, [&](Index i) { return x[i] * x[i]; }));
      const float factor = 1 / scales[lane];
      uint16_t words[kPieceDepth + 1];
      for (Index i = 0; i < values.depth; ++i) words[i] = static_cast<uint16_t>(rounded(x[i] * factor));
      words[values.depth] = 0;
      for (Index i = 0; i < ceil_div(values.depth, 2); ++i) pairs[i * kPanel + lane] = read_as<uint32_t>(words + 2 * i);
    }
  }

  static void pack(const Strided& values, std::byte* piece) {
    const bool across = values.lane_stride == 1 && values.lanes == kPanel && values.depth % 2 == 0;
    (across ? pack_across : pack_along)(values, reinterpret_cast<float*>(piece),
                                        reinterpret_cast<uint32_t*>(piece) + kPanel);
  }

  // Multiplies `Rows` lanes of a piece, from `a_lanes`, by the pieces of `Count` panels. Meanwhile it fetches the
  // piece that follows `fetched` in memory.
  template <int Count>
  static void multiply_by(const std::byte* a_lanes, const Pieces& b, const std::byte* fetched, Sums sums) {
    const Index end = piece_bytes(b.depth);
    typename V::Ints totals[Rows][Count] = {};
    for (Index at = kLine; at < end; at += kLine) {
      WOQ_PREFETCH_L2(ahead_of(fetched + at, end));
      typename V::Ints lanes[Count];
      WOQ_UNROLL for (int p = 0; p < Count; ++p) lanes[p] = V::load_ints(b.first + p * b.stride + at);
      WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
        WOQ_UNROLL for (int p = 0; p < Count; ++p) Pairs::add(totals[r][p], lanes[p], a_lanes + at + Index{4} * r);
      }
    }
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Count; ++p) {
        float* out = sums.data + r * sums.stride + p * kPanel;
        const auto scale = V::load(b.first + p * b.stride) * V::splat(read_as<float>(a_lanes + Index{4} * r));
        V::store(out, V::fma(V::to_floats(totals[r][p]), scale, V::load(out)));
      }
    }
  }

  // A few of b's pieces stay in the L1 cache, while all of a's pass by them.
  static void multiply(const Pieces& a, const Pieces& b, Sums sums) {
    for (Index panel = 0; panel < b.count;) {
      const Index count = panel + Panels <= b.count ? Panels : 1;
      const Pieces held = {b.first + panel * b.stride, b.stride, count, b.depth};
      for (Index row = 0; row < a.count * kPanel; row += Rows) {
        const std::byte* piece = a.first + row / kPanel * a.stride;
        const std::byte* fetched = row % kPanel == 0 ? piece : held.first + row / kPanel % count * b.stride;
        (count == Panels ? multiply_by<Panels>
                         : multiply_by<1>)(piece + row % kPanel * 4, held, fetched,
                                           {sums.data + row * sums.stride + panel * kPanel, sums.stride});
      }
      panel += count;
    }
  }

  static constexpr ProductKernel kKernel = {pack, multiply};
};

}  // namespace woq
