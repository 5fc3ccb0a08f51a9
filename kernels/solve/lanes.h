// Code that the two searches share. They solve 16 rows at once, one in each lane, in plain loops that each ISA file
// compiles and the compiler vectorizes.
#pragma once

#include "pack/round_row.h"
#include "solve/solver_kernels.h"

namespace woq {
namespace {

using Lanes = float[kPanel];

template <class Body>
WOQ_INLINE void each_lane(const Body& body) {
  WOQ_NO_UNROLL for (Index lane = 0; lane < kPanel; ++lane) body(lane);
}

// Rounds a scale to its stored type. The result is never zero, and never infinite.
inline float storable_scale(float scale, FloatType type) {
  const float largest = type == FloatType::kFp16 ? 65504.0F : 0x1p126F;
  return stored_scale(smaller(larger(scale, -largest), largest), type);
}

// out[matrix.lanes] = matrix * columns[matrix.depth]
inline void multiply_lanes(const RowOps& ops, const Strided& matrix, const Lanes* columns, Lanes* out) {
  ops.dense({.x = matrix.data,
             .x_stride = matrix.lane_stride,
             .rows = matrix.lanes,
             .k = matrix.depth,
             .panels = reinterpret_cast<const std::byte*>(columns),
             .type = FloatType::kFp32,
             .panel_count = 1,
             .panel_bytes = 0,
             .input_bytes = sizeof(Lanes),
             .out = *out,
             .out_stride = kPanel});
}

// Returns the low byte of a whole number. Unlike a cast, this is defined for NaN.
inline uint8_t low_byte(float whole) { return static_cast<uint8_t>(bits_of(whole + 0x1.8p23F)); }

}  // namespace
}  // namespace woq
