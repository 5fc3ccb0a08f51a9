// What an ISA file provides. Kernels neither allocate nor schedule: ops/matmul.cpp does both.
#pragma once

#include "pack/layout.h"
#include "pack/rounding.h"

namespace woq {

enum class Compute : uint8_t { kFp32, kInt8, kBf16 };
constexpr int kComputeTypes = 3;
constexpr float kTinyBlock = 0x1p-120F;  // of int8 activations: below this 127 / largest overflows

// Activations are cut into row tiles. A tile of r rows is [steps][r] blocks, each of 32 inputs of one row.
struct Tile {
  const std::byte* blocks;
  Index rows;
};

// Sums for a tile of outputs. Kernels add to them, always in whole panels.
struct Sums {
  float* data;
  Index stride;
};

// A run of steps of some consecutive panels. It starts at a span's start.
struct Slab {
  const Layout* layout;
  const std::byte* first_panel;
  Index panels;
  Index first_step, steps;
};

constexpr Index kBlockRows = 144;

// The GEMM of one compute type. Its two paths do the same arithmetic in the same order, so a row's result
// does not depend on how many rows came with it.
struct GemmKernel {
  Index block_bytes;
  // Writes the blocks of one tile, from `rows` rows of x that are `stride` floats apart.
  void (*prepare)(const Layout& layout, const float* x, Index stride, Index rows, std::byte* blocks);

  // Small M: weights are unpacked in registers as they stream by.
  Index direct_limit;  // the largest M that takes this path
  Index direct_rows;
  void (*direct)(const Slab& weights, Tile tile, Sums sums);

  // Large M: at most tile_panels x slab_steps of the weights are expanded into scratch that stays in the
  // first-level cache, and every tile is multiplied with that.
  Index tile_rows = 0, tile_panels = 0, slab_steps = 0;
  Index scratch_bytes = 0;
  void (*expand)(const Slab& weights, std::byte* scratch) = nullptr;
  void (*multiply)(const Slab& weights, const std::byte* scratch, Tile tile, Sums sums) = nullptr;

  // Runs the kernel's multiplying instruction and nothing else, to measure the machine's limit. Returns how many
  // operations that was. `data` is 4 KB to read and write, so that the compiler can't tell what it holds.
  int64_t (*peak)(Index rounds, std::byte* data) = nullptr;

  // Rows that share one expansion of the weights. Their part of a slab should stay in the second-level cache.
  Index block_rows = kBlockRows;

  // Around a run of calls to `multiply` on one thread.
  void (*before)() = nullptr;
  void (*after)() = nullptr;

  // Below so many rows, another kernel that gives the same bits is the faster.
  Index least_rows = 0;
  const GemmKernel* for_fewer_rows = nullptr;
};

// kClampedSilu is gpt-oss's, which also clamps what it gates and adds 1 to that.
enum class Activation : uint8_t { kSilu, kGeluTanh, kGelu, kRelu, kSigmoid, kClampedSilu };

struct Normalization {
  const float *weight, *bias;
  float epsilon;
  bool centred;  // LayerNorm, and not RMSNorm
};

struct Softmax {
  float peak, total;
};

// out[rows][16 * panel_count] = x[rows][k] * floats that lie as panels of 16 outputs. Each output is one chain of
// multiply-adds, whatever the number of rows.
struct DenseProduct {
  const float* x;
  Index x_stride, rows, k;
  const std::byte* panels;
  FloatType type;
  Index panel_count;
  Index panel_bytes, input_bytes;  // from one panel to the next, and from one input's 16 values to the next's
  float* out;
  Index out_stride;
  Index next_bytes = 0;  // from these panels to the next product's, which are prefetched meanwhile
};

constexpr Index kDeltaStrip = 32;

// Tokens of one sequence, through a strip of columns of one head's state. Columns don't affect each other.
struct DeltaJob {
  const float *queries, *keys, *values;
  Index stride;  // of those three, from one token to the next
  const float *strengths, *decays;
  Index gate_stride;
  Index tokens, key_size, columns;
  float* state;  // [key_size][kDeltaStrip]
  float* out;
  Index out_stride;
};

// What a decoder needs beside the GEMM.
struct RowOps {
  void (*normalize)(const Normalization& norm, const float* x, Index count, float* out);
  // out = f(x), times `gated` unless that is null.
  void (*activate)(Activation kind, const float* x, const float* gated, Index count, float* out);
  // Replaces scores with e^(score - peak).
  Softmax (*exponentiate)(float* scores, Index count);
  // Returns the power of two that `out` must be multiplied by: 1, unless the largest value is out of fp16's range.
  float (*narrow_to_fp16)(const float* x, Index count, uint16_t* out);
  float (*narrow_to_bytes)(const float* x, Index count, uint8_t* out);  // returns their scale
  void (*dense)(const DenseProduct& job);
  void (*add_products)(const float* a, const float* b, Index count, float* to);
  void (*add_scaled)(const float* x, float gain, Index count, float* to);
  void (*cap)(float cap, Index count, float* x);
  void (*delta_rule)(const DeltaJob& job);
};

struct ProductKernel;
struct SearchJob;
struct BlockSearchJob;

// Each solves the 16 rows from `first_row`. See solve/solver_kernels.h.
using SearchPanel = void (*)(const SearchJob& job, Index first_row, const RowOps& ops, float* scratch);
using SearchBlocks = void (*)(const BlockSearchJob& job, Index first_row, const RowOps& ops, float* scratch);

// One ISA's kernels. A null entry means that a lower ISA's serves.
struct Kernels {
  RoundRow round_row = nullptr;
  const GemmKernel* fp32 = nullptr;
  const GemmKernel* int8 = nullptr;
  const GemmKernel* bf16 = nullptr;
  const RowOps* row_ops = nullptr;
  SearchBlocks search_blocks = nullptr;
  SearchPanel search = nullptr;
  const ProductKernel* product = nullptr;
};

}  // namespace woq
