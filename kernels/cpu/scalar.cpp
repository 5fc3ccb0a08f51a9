// Plain loops, for any CPU. They follow the formulas of gemm_fp32.h and gemm_int8.h with none of their
// tiling, which makes this the reference that other ISAs are checked against, bit for bit.
#include <type_traits>

#include "cpu/gemm_fp32.h"
#include "cpu/int8_blocks.h"
#include "cpu/row_ops.h"
#include "pack/round_row.h"
#include "solve/block_search.h"
#include "solve/search_panel.h"

namespace woq {
namespace {

constexpr Index kRows = 32;  // rows that share one unpacking of the weights

// Returns a * b + c, rounded once. Without an FMA instruction, libm's fmaf is a slow call. So the exact product is
// summed in a double that is rounded to odd, which avoids double rounding (Boldo and Melquiond, 2008).
WOQ_INLINE float fused(float a, float b, float c) {
#ifdef FP_FAST_FMAF
  return fmaf(a, b, c);
#else
  const double product = double{a} * b;
  const double sum = product + c;
  const double from_c = sum - product;
  const double lost = (product - (sum - from_c)) + (c - from_c);
  const double outwards = lost * sum;  // NaN if the sum isn't finite
  const double last_bit = 0x1p-1074;
  const double too_large = outwards < 0 ? last_bit : 0;  // as doubles, these vectorize on SSE2
  const double too_small = outwards > 0 ? last_bit : 0;
  const uint64_t truncated = read_as<uint64_t>(&sum) - read_as<uint64_t>(&too_large);
  const uint64_t odd = truncated | read_as<uint64_t>(&too_large) | read_as<uint64_t>(&too_small);
  return static_cast<float>(read_as<double>(&odd));
#endif
}

WOQ_INLINE void add_product(const float* __restrict column, float input, float* __restrict sums) {
#ifndef FP_FAST_FMAF
  // Rounding to double and then to float errs only where the double lies halfway between two floats, which is rare.
  constexpr uint32_t kBelowFloat = (1U << 29) - 1;
  constexpr uint32_t kSmallestNormal = 0x38100000;  // 2^-126, as a double's high half. Subnormals tie at other bits
  float rounded[kPanel];
  uint32_t doubtful = 0;
  WOQ_NO_UNROLL for (Index lane = 0; lane < kPanel; ++lane) {
    const double sum = double{column[lane]} * input + sums[lane];
    const auto bits = read_as<uint64_t>(&sum);
    const uint32_t magnitude = static_cast<uint32_t>(bits >> 32) & ~kSignBit;
    doubtful |= static_cast<uint32_t>((static_cast<uint32_t>(bits) & kBelowFloat) == 1U << 28);
    doubtful |= static_cast<uint32_t>(magnitude - 1 < kSmallestNormal);
    rounded[lane] = static_cast<float>(sum);
  }
  if (doubtful == 0) {
    std::memcpy(sums, rounded, sizeof rounded);
    return;
  }
#endif
  WOQ_NO_UNROLL for (Index lane = 0; lane < kPanel; ++lane) sums[lane] = fused(column[lane], input, sums[lane]);
}

// One step of one panel, unpacked.
struct Step {
  Lane lanes[kPanel];
};

template <class Format>
Step read_step(const Slab& slab, Index panel, Index step) {
  Step result;
  for (Index lane = 0; lane < kPanel; ++lane) {
    result.lanes[lane] =
        read_lane<Format>(*slab.layout, slab.first_panel + panel * slab.layout->panel_bytes, step, lane);
  }
  return result;
}

void multiply_fp32(const Slab& slab, Tile tile, Sums sums) {
  for (Index panel = 0; panel < slab.panels; ++panel) {
    const auto* x = reinterpret_cast<const float*>(tile.blocks);
    for (Index index = 0; index < slab.steps; ++index) {
      float weights[kStep][kPanel];
      with_format(*slab.layout, [&](auto format) {
        const Step step = read_step<decltype(format)>(slab, panel, index);
        for (Index lane = 0; lane < kPanel; ++lane) {
          for (Index i = 0; i < kStep; ++i) weights[i][lane] = weight_at<decltype(format)>(step.lanes[lane], i);
        }
      });
      for (Index row = 0; row < tile.rows; ++row, x += kStep) {
        float* out = sums.data + row * sums.stride + panel * kPanel;
        for (Index i = 0; i < kStep; ++i) add_product(weights[i], x[i], out);
      }
    }
  }
}

template <Index Count>
int32_t dot(const uint8_t* codes, const int8_t* values) {
  int32_t sum = 0;
  for (Index i = 0; i < Count; ++i) sum += int16_t{codes[i]} * int16_t{values[i]};
  return sum;
}

// Adds one step of one row to the sums of its span, and those to `out` after the span's last step.
void add_to_span(const Step& step, const Int8Block& block, bool has_zeros, bool first, bool last, float* span,
                 float* out) {
  float dots[kPanel];
  for (Index lane = 0; lane < kPanel; ++lane) {
    if (first) span[lane] = (has_zeros ? step.lanes[lane].zero : 1) * block.zero_term;
    dots[lane] = static_cast<float>(dot<kStep>(step.lanes[lane].values, block.values));
  }
  add_product(dots, block.scale, span);
  for (Index lane = 0; last && lane < kPanel; ++lane)
    out[lane] = fused(span[lane], step.lanes[lane].scales[0], out[lane]);
}

// What the steps of a GGUF type that share the activations' scale add up to, for one row.
struct Shared {
  int32_t totals[kPanel];
  float offsets[kSharedSteps * kMaxGroups][kPanel], group_sums[kSharedSteps * kMaxGroups];
  Index groups;
};

// The same for a GGUF type.
template <class Format>
void add_to_shared(const Step& step, const Int8Block& block, bool first, bool last, Shared& shared, float* out) {
  constexpr Index kGroup = kStep / Format::kGroups;
  if (first) shared = {};
  for (Index group = 0; group < Format::kGroups; ++group, ++shared.groups) {
    for (Index lane = 0; lane < kPanel; ++lane) {
      const int32_t sum = dot<kGroup>(step.lanes[lane].values + group * kGroup, block.values + group * kGroup);
      shared.totals[lane] +=
          step.lanes[lane].multiples[group] * (Format::kHasOffsets ? sum : sum + block.starts[group]);
      shared.offsets[shared.groups][lane] = step.lanes[lane].offsets[group];
    }
    if (Format::kHasOffsets) shared.group_sums[shared.groups] = block.group_sums[group];
  }
  if (!last) return;
  float sums[kPanel];
  for (Index lane = 0; lane < kPanel; ++lane)
    sums[lane] = static_cast<float>(shared.totals[lane]) * step.lanes[lane].block_scale;
  for (Index group = 0; Format::kHasOffsets && group < shared.groups; ++group)
    add_product(shared.offsets[group], shared.group_sums[group], sums);
  add_product(sums, block.scale, out);
}

void multiply_int8(const Slab& slab, Tile tile, Sums sums) {
  with_format(*slab.layout, [&](auto format) {
    using Format = decltype(format);
    const Index period = Format::kInBlocks ? slab.layout->shared_steps : slab.layout->span_steps;
    std::conditional_t<Format::kInBlocks, Shared, float[kPanel]> partial[kRows] = {};
    for (Index panel = 0; panel < slab.panels; ++panel) {
      const auto* block = reinterpret_cast<const Int8Block*>(tile.blocks);
      for (Index index = 0; index < slab.steps; ++index) {
        const Step step = read_step<Format>(slab, panel, index);
        const bool first = index % period == 0;
        const bool last = (index + 1) % period == 0 || index + 1 == slab.steps;
        for (Index row = 0; row < tile.rows; ++row, ++block) {
          float* out = sums.data + row * sums.stride + panel * kPanel;
          if constexpr (Format::kInBlocks) {
            add_to_shared<Format>(step, *block, first, last, partial[row], out);
          } else {
            add_to_span(step, *block, slab.layout->has_zeros, first, last, partial[row], out);
          }
        }
      }
    }
  });
}

void multiply_dense(const DenseProduct& job) {
  for (Index panel = 0; panel < job.panel_count; ++panel) {
    float* out = job.out + panel * kPanel;
    for (Index row = 0; row < job.rows; ++row) std::memset(out + row * job.out_stride, 0, kPanel * sizeof(float));
    for (Index i = 0; i < job.k; ++i) {
      float column[kPanel];
      const std::byte* from = job.panels + panel * job.panel_bytes + i * job.input_bytes;
      if (job.type == FloatType::kByte) {
        for (Index lane = 0; lane < kPanel; ++lane)
          column[lane] = static_cast<float>(read_as<uint8_t>(from + lane) - 128);
      } else {
        widen(from, job.type, kPanel, column);
      }
      for (Index row = 0; row < job.rows; ++row) {
        add_product(column, job.x[row * job.x_stride + i], out + row * job.out_stride);
      }
    }
  }
}

// The only two operations of `V` (see vec_avx2.h) that prepare_int8 needs.
struct Plain {
  static float largest_magnitude(const float* inputs, Index count) { return woq::largest_magnitude(inputs, count); }

  static HalfSums store_int8(const float* inputs, float factor, int8_t* to) {
    HalfSums sums = {};
    for (Index i = 0; i < kStep; ++i) to[i] = static_cast<int8_t>(round_even(inputs[i] * factor));
    for (Index i = 0; i < kStep / 2; ++i) sums.first += to[i], sums.second += to[kStep / 2 + i];
    return sums;
  }
};

constexpr GemmKernel kFp32 = {.block_bytes = kStep * sizeof(float),
                              .prepare = prepare_fp32,
                              .direct_limit = PTRDIFF_MAX,
                              .direct_rows = kRows,
                              .direct = multiply_fp32};

constexpr GemmKernel kInt8 = {.block_bytes = sizeof(Int8Block),
                              .prepare = prepare_int8<Plain>,
                              .direct_limit = PTRDIFF_MAX,
                              .direct_rows = kRows,
                              .direct = multiply_int8};

constexpr GemmKernel kBf16 = emulating_bf16(kFp32);
constexpr RowOps kRowOps = row_ops(multiply_dense);

}  // namespace

extern const Kernels kScalarKernels = {round_row, &kFp32, &kInt8, &kBf16, &kRowOps, search_blocks, search_panel};

}  // namespace woq
