// The GEMM's driver: out[m, n] = x[m, k] * W^T. K is never split across threads, so no result depends on their number.
#pragma once

#include "base/thread_team.h"
#include "cpu/kernel.h"
#include "pack/packed_matrix.h"

namespace woq {

// A finished block of the product.
struct OutputBlock {
  Index first_row, rows;
  Index first_column, columns;
  float* data;
  Index stride;
  const float* second_half = nullptr;  // with `in_halves`: the same block of the second half of the outputs
};

// Receives each finished block while it is still in the CPU's cache. It is called on several threads at once.
using Epilogue = FunctionRef<void(const OutputBlock&)>;

struct Matmul {
  const GemmKernel& kernel;
  const ThreadTeam& team;
  // For an int8 kernel: also multiply each row's rounding residual, as an extra row. That gives about 16 bits.
  bool two_terms = false;
  // Whether each block comes with its twin in the second half of the outputs. That half must start at a panel, and
  // `two_terms` must be off.
  bool in_halves = false;

  // x has m rows that are `stride` floats apart. `bias` is [n], or null.
  void operator()(const float* x, Index m, Index stride, const PackedMatrix& weight, const float* bias,
                  Epilogue epilogue) const;

  // The same product, from a contiguous x to a contiguous `out`.
  void operator()(const float* x, Index m, const PackedMatrix& weight, const float* bias, float* out) const;
};

}  // namespace woq
