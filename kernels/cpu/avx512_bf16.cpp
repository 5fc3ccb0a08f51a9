#include "cpu/gemm_bf16.h"

namespace woq {
namespace {

constexpr int kTileRows = 12;

template <int Rows>
WOQ_INLINE void add_pair(__m512 (&span)[Rows][kBf16Panels], const std::byte* lines, const std::byte* activations) {
  WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
    const __m512i pair = Avx512::splat_quad(activations + r * kLine);
    WOQ_UNROLL for (int p = 0; p < kBf16Panels; ++p) {
      span[r][p] = _mm512_dpbf16_ps(span[r][p], (__m512bh)Avx512::load_ints(lines + p * kLine).all, (__m512bh)pair);
    }
  }
}

template <int Rows>
void multiply_rows(const Slab& slab, const std::byte* weights, const std::byte* blocks, Sums sums) {
  blocks += slab.first_step * Rows * kLine;
  for (Index left = slab.steps; left > 0; left -= slab.layout->span_steps) {
    const std::byte* scales = weights;
    weights += kBf16Lines;
    __m512 span[Rows][kBf16Panels];
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) span[r][0] = span[r][1] = _mm512_setzero_ps();
    for (Index step = smaller(left, slab.layout->span_steps); step > 0; --step, blocks += Rows * kLine) {
      WOQ_NO_UNROLL for (Index pair = 0; pair < kPairs; ++pair, weights += kBf16Lines)
          add_pair(span, weights, blocks + 4 * pair);
    }
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < kBf16Panels; ++p) {
        float* at = sums.data + r * sums.stride + p * kPanel;
        Avx512::store(at, Avx512::fma({span[r][p]}, Avx512::load(scales + p * kLine), Avx512::load(at)));
      }
    }
  }
}

void multiply(const Slab& slab, const std::byte* scratch, Tile tile, Sums sums) {
  with_rows<kTileRows>(tile.rows,
                       [&](auto rows) { multiply_rows<decltype(rows)::kValue>(slab, scratch, tile.blocks, sums); });
}

int64_t peak(Index rounds, std::byte* data) {
  __m512 span[kTileRows][kBf16Panels] = {};
  for (Index round = 0; round < rounds; ++round) add_pair(span, data, data + (round & 1) * 4);
  WOQ_UNROLL for (int i = 0; i < kTileRows * kBf16Panels; ++i) Avx512::store(data + i * kLine, {span[i / 2][i % 2]});
  return 4 * kPanel * kTileRows * kBf16Panels * rounds;
}

constexpr GemmKernel kBf16 = bf16_kernel(kTileRows, multiply, peak);

}  // namespace

extern const Kernels kAvx512Bf16Kernels = {.bf16 = &kBf16};

}  // namespace woq
