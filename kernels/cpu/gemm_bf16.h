// Operands for x86's bf16 instructions.
//
// code - zero is exact in bf16, and its product with a scale is not. So a span sums activation * (code - zero), and
// is scaled in fp32 afterwards: only the activations are rounded. There is no direct (small-M) path, since small M
// gains nothing from bf16 and another instruction would round differently.
//
// A GGUF type's groups are too short for that, and may have offsets, so it takes the fp32 kernel with the same rounded
// activations.
#pragma once

#include "cpu/panel_reader.h"
#include "cpu/vec_avx512.h"

namespace woq {

extern const GemmKernel kAvx512EmulatedBf16;

constexpr Index kPairs = kStep / 2;  // lines in a step, each of 16 outputs x 2 consecutive inputs
constexpr Index kBf16Panels = 2;
constexpr Index kBf16SlabSteps = 8;
constexpr Index kBf16Lines = kBf16Panels * kLine;

static inline void prepare_bf16(const Layout& layout, const float* x, Index stride, Index rows, std::byte* out) {
  auto* blocks = reinterpret_cast<uint16_t*>(out);
  for (Index step = 0; step < layout.steps; ++step) {
    for (Index row = 0; row < rows; ++row, blocks += kStep) {
      float padded[kStep];
      const float* inputs = step_inputs(x + row * stride, step, layout.k, padded);
      for (Index i = 0; i < kStep; ++i) blocks[i] = to_bf16(inputs[i]);
    }
  }
}

// Each span becomes a line of scales, then kPairs lines for each step, with the panels interleaved line by line.
static inline void expand_bf16(const Slab& slab, std::byte* scratch) {
  with_width(slab.layout->bits, [&](auto width) {
    for (Index panel = 0; panel < kBf16Panels; ++panel) {
      PanelReader<Avx512, decltype(width), 1, false> reader(slab, smaller(panel, slab.panels - 1));
      std::byte* to = scratch + panel * kLine;
      for (Index left = slab.steps; left > 0; left -= slab.layout->span_steps) {
        reader.begin_span();
        Avx512::store(to, reader.scales(0));
        to += kBf16Lines;
        const Avx512::Floats zeros = reader.zeros(0);
        const auto centred = [&](Avx512::Ints codes) WOQ_LAMBDA_INLINE {  // exact in bf16: the low 16 bits are zero
          return Avx512::Ints{_mm512_castps_si512((Avx512::to_floats(codes) - zeros).all)};
        };
        for (Index step = smaller(left, slab.layout->span_steps); step > 0; --step, reader.next_step()) {
          repeat<kQuads>([&](auto quad) WOQ_LAMBDA_INLINE {
            const Avx512::Ints codes = reader.template quad<decltype(quad)::kValue>(0);
            Avx512::store_ints(to, centred(Avx512::byte_of<0>(codes)) >> 16 | centred(Avx512::byte_of<1>(codes)));
            to += kBf16Lines;
            Avx512::store_ints(to, centred(Avx512::byte_of<2>(codes)) >> 16 | centred(Avx512::byte_of<3>(codes)));
            to += kBf16Lines;
          });
        }
      }
    }
  });
}

static constexpr GemmKernel bf16_kernel(Index tile_rows, decltype(GemmKernel::multiply) multiply,
                                        decltype(GemmKernel::peak) peak) {
  return {.block_bytes = kStep * sizeof(uint16_t),
          .prepare = prepare_bf16,
          .direct_limit = 0,
          .direct_rows = 0,
          .direct = nullptr,
          .tile_rows = tile_rows,
          .tile_panels = kBf16Panels,
          .slab_steps = kBf16SlabSteps,
          .scratch_bytes = (kPairs + 1) * kBf16Lines * kBf16SlabSteps,
          .expand = expand_bf16,
          .multiply = multiply,
          .peak = peak,
          .for_blocks = &kAvx512EmulatedBf16};
}

}  // namespace woq
