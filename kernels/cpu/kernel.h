// What an ISA file provides. Kernels neither allocate nor schedule: ops/matmul.cpp does both.
#pragma once

#include "pack/layout.h"
#include "pack/rounding.h"

namespace woq {

enum class Compute : uint8_t { kFp32, kInt8, kBf16 };
constexpr int kComputeTypes = 3;
constexpr float kTinyBlock = 0x1p-120F;  // the least magnitude of an int8 block: below it, 127 / largest overflows

// Activations are cut into row tiles. A tile of r rows is [steps][r] blocks, each of 32 inputs of one row.
struct Tile {
  const std::byte* blocks;
  Index rows;
};

// The accumulators for a tile of outputs. Kernels add to them, always in whole panels.
struct Sums {
  float* data;
  Index stride;
};

// A part of a weight: consecutive steps of consecutive panels. It always begins at the start of a span.
struct Slab {
  const Layout* layout;
  const std::byte* first_panel;
  Index panels;
  Index first_step, steps;
};

constexpr Index kBlockRows = 144;
constexpr int kWideBits = 7;

// The GEMM of one compute type. Its two paths do the same arithmetic in the same order, so a row's result
// does not depend on how many rows came with it.
struct GemmKernel {
  Index block_bytes;
  // Writes the blocks of one tile, from `rows` rows of x that are `stride` floats apart.
  void (*prepare)(const Layout& layout, const float* x, Index stride, Index rows, std::byte* blocks);

  // The direct path, for small M: weights are unpacked in registers as they are read.
  Index direct_limit;  // the largest M that takes this path
  Index direct_rows;
  void (*direct)(const Slab& weights, Tile tile, Sums sums);

  // The tiled path, for large M: a slab of at most tile_panels x slab_steps is expanded into scratch that stays in the
  // L1 cache, and every tile of activations is multiplied with that scratch. For a GGUF type, slab_steps is rounded up
  // to whole blocks.
  Index tile_rows = 0, tile_panels = 0, slab_steps = 0;
  Index scratch_bytes = 0;
  void (*expand)(const Slab& weights, std::byte* scratch) = nullptr;
  void (*multiply)(const Slab& weights, const std::byte* scratch, Tile tile, Sums sums) = nullptr;

  // Runs only the kernel's multiply instruction, to measure the machine's peak, and returns the number of operations.
  // `data` is 4 KB to read and write, so that the compiler can't optimize the work away.
  int64_t (*peak)(Index rounds, std::byte* data) = nullptr;

  // How many rows share one expansion of the weights. Their activations for a slab should fit in the L2 cache.
  Index block_rows = kBlockRows;

  // If set, these are called before and after a run of calls to `multiply` on one thread.
  void (*before)() = nullptr;
  void (*after)() = nullptr;

  // With fewer than `least_rows` rows, `for_fewer_rows` is used instead: it gives the same bits, and is faster.
  Index least_rows = 0;
  const GemmKernel* for_fewer_rows = nullptr;

  // If set, this is used instead for a layout that has a BlockFormat.
  const GemmKernel* for_blocks = nullptr;

  // If set, this is the tiled path for the layouts that it `suits` on this CPU. It gives the same bits.
  const GemmKernel* faster_tiles = nullptr;
  bool (*suits)(const Layout& layout) = nullptr;
};

// kClampedSilu is gpt-oss's activation, which also clamps the values that it gates and adds 1 to them.
enum class Activation : uint8_t { kSilu, kGeluTanh, kGelu, kRelu, kSigmoid, kClampedSilu };

struct Normalization {
  const float *weight, *bias;
  float epsilon;
  bool centred;  // true for LayerNorm, false for RMSNorm
};

struct Softmax {
  float peak, total;
};

// out[rows][16 * panel_count] = x[rows][k] * a float matrix that is laid out in panels of 16 outputs. Each output is
// one chain of multiply-adds, whatever the number of rows.
struct DenseProduct {
  const float* x;
  Index x_stride, rows, k;
  const std::byte* panels;
  FloatType type;
  Index panel_count;
  Index panel_bytes, input_bytes;  // strides: between panels, and between the 16 values of consecutive inputs
  float* out;
  Index out_stride;
  Index next_bytes = 0;  // the offset of the next product's panels, which are prefetched meanwhile
};

constexpr Index kDeltaStrip = 32;

// The delta rule for one sequence's tokens, on a strip of columns of one head's state. Columns are independent.
struct DeltaJob {
  const float *queries, *keys, *values;
  Index stride;  // floats between consecutive tokens in queries, keys and values
  const float *strengths, *decays;
  Index gate_stride;
  Index tokens, key_size, columns;
  float* state;  // [key_size][kDeltaStrip]
  float* out;
  Index out_stride;
};

// The operations that a decoder needs besides the GEMM.
struct RowOps {
  void (*normalize)(const Normalization& norm, const float* x, Index count, float* out);
  // out = f(x), times `gated` unless that is null.
  void (*activate)(Activation kind, const float* x, const float* gated, Index count, float* out);
  // Replaces scores with e^(score - peak).
  Softmax (*exponentiate)(float* scores, Index count);
  // Converts x to fp16, and returns the power of two that `out` must be multiplied by. That is 1 unless the largest
  // value is outside fp16's range.
  float (*narrow_to_fp16)(const float* x, Index count, uint16_t* out);
  float (*narrow_to_bytes)(const float* x, Index count, uint8_t* out);  // returns the scale of the bytes
  void (*dense)(const DenseProduct& job);
  void (*add_products)(const float* a, const float* b, Index count, float* to);
  void (*add_scaled)(const float* x, float gain, Index count, float* to);
  void (*cap)(float cap, Index count, float* x);
  void (*delta_rule)(const DeltaJob& job);
};

struct ProductKernel;
struct SearchJob;
struct BlockSearchJob;

// Each of these searches for the codes of the 16 rows from `first_row`. See solve/solver_kernels.h.
using SearchPanel = void (*)(const SearchJob& job, Index first_row, const RowOps& ops, float* scratch);
using SearchBlocks = void (*)(const BlockSearchJob& job, Index first_row, const RowOps& ops, float* scratch);

// One ISA's kernels. A null entry is inherited from the ISA's base.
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
