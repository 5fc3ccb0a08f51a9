// What an ISA file provides for calibration. As in the GEMM, kernels neither allocate nor schedule.
#pragma once

#include "cpu/kernel.h"

namespace woq {

// The product of two float matrices, computed in 16-bit integers, which x86 multiplies twice as fast as floats.
//
// A piece is 16 lanes (rows of the matrix) by at most kPieceDepth values: 16 scales, then [pairs][16 lanes][2].
// Each lane is scaled to an L2 norm just under 2^15, so by Cauchy-Schwarz no dot product overflows 32 bits.
// That keeps about 12 bits of each value, where bf16 keeps 8.
constexpr Index kPieceDepth = 256;

static constexpr Index piece_bytes(Index depth) { return (1 + ceil_div(depth, 2)) * kPanel * 4; }

// A view of a [lanes, depth] float matrix, with strides in elements.
struct Strided {
  const float* data;
  Index lanes, depth;
  Index lane_stride, depth_stride;
};

// The pieces of several panels, for the same `depth` values. They are `stride` bytes apart.
struct Pieces {
  const std::byte* first;
  Index stride, count, depth;
};

struct ProductKernel {
  void (*pack)(const Strided& values, std::byte* piece);
  void (*multiply)(const Pieces& a, const Pieces& b, Sums sums);  // sums[16 * a.count][16 * b.count] += a * b^T
};

// Chooses codes, scales and zero points that make (w - q)^T H (w - q) small, for each row w.
struct SearchJob {
  const float* weights;  // [n, k]
  Index n, k;
  const float* hessian;  // [k, k], positive definite
  const int32_t* order;  // [k]: the columns in the order of rounding, in which each group is contiguous
  // In that order, H = L^T D L. `feedback` is the unit lower triangle L, and `pivots` the diagonal of D.
  const float* feedback;
  const float* pivots;
  int bits;
  Index group_size;
  Grid grid;
  FloatType scale_type;
  int trials, sweeps;
  uint8_t* codes;  // [n, k]
  float* scales;   // [n, groups]: values that scale_type holds exactly
  uint8_t* zeros;  // [n, groups]
};

static constexpr Index search_scratch(Index k, Index groups) { return (9 * k + 2 * groups) * kPanel; }

constexpr Index kLargestGroup = 32;
constexpr Index kTableSize = 16;

constexpr Index kSignedRun = 8;  // In a codebook type, this many consecutive weights share a byte of signs.
constexpr Index kMostMagnitudes = 8;
constexpr Index kMostHalves = 81;
constexpr Index kEntriesAtOnce = 8;

// The vectors of magnitudes that consecutive weights may take. Their signs are stored apart.
struct Codebook {
  Index length;  // of a vector: 4 or 8
  Index magnitude_count;
  float magnitudes[kMostMagnitudes];
  float typical;  // the root mean square of all entries
  Index entries;  // a multiple of kEntriesAtOnce
  // [entries, 2]: each half of an entry as a number, whose digits are the indices of its magnitudes
  const uint8_t* halves;
  const float* vectors;  // [entries, length]
  bool has_parity;       // whether each kSignedRun weights must have an even number of minuses
};

// One of GGUF's grids. A value is step * multiple * level - floor_step * floor_multiple, where a block has the two
// steps as fp16, and each of its groups has the two multiples as integers. In a block of one group those are 1.
struct BlockGrid {
  Index block_size, group_size;
  int lowest, highest;  // the range of levels
  const int8_t* table;  // the levels in ascending order, or null if they are evenly spaced
  int least_multiple, most_multiple;
  bool has_floor;
  // With a codebook, multiples are odd, and a level is stored as a whole number of `unit`.
  const Codebook* codebook = nullptr;
  float unit = 1;
};

// A SearchJob on a BlockGrid. `order` keeps each group contiguous, and with a codebook also in its own order. If it is
// null, so are `feedback` and `pivots`, and each weight takes its nearest level.
struct BlockSearchJob {
  const float* weights;  // [n, k]
  Index n, k;
  const int32_t* order;
  const float* feedback;
  const float* pivots;
  BlockGrid grid;
  int breadth;                          // each group tries breadth^2 candidate grids, or breadth with a codebook
  int8_t* levels;                       // [n, k]
  int8_t *multiples, *floor_multiples;  // [n, groups]
  float *steps, *floor_steps;           // [n, blocks]: values that fp16 holds exactly
};

static constexpr Index block_search_scratch(Index k, Index blocks) { return (2 * k + 2 * blocks) * kPanel; }

}  // namespace woq
