// The decoder's back end for the CPU.
#pragma once

#include "decoder/model.h"
#include "ops/kv_cache.h"
#include "ops/linear.h"

namespace woq {

class CpuOps {
 public:
  using Linear = woq::Linear;
  using Cache = KvCache;
  static constexpr bool kHasExperts = true;

  struct Norm {
    std::vector<float> weight, bias;  // of one length
    float epsilon;
    bool centred;  // LayerNorm, and not RMSNorm

    [[nodiscard]] Index width() const { return std::ssize(weight); }
    [[nodiscard]] Normalization view() const { return {weight.data(), bias.data(), epsilon, centred}; }
  };

  using Segments = std::span<const Segment<KvCache>>;

  CpuOps(const RowOps& ops, int threads) : ops_(&ops), team_(threads) {}

  // Memory that lasts as long as this object.
  float* workspace(Index floats) { return workspaces_.emplace_back().reserve<float>(floats); }
  static void read(const float* from, Index count, float* host);

  void look_up(const Linear& table, std::span<const int32_t> indices, Index offset, float* out) const;
  void add(const float* x, float gain, Index count, float* to) const;
  void scale(float gain, Index count, float* x) const;
  void cap(float cap, Index count, float* x) const;
  void norm(const Norm& norm, const float* x, Index rows, float* out) const;  // `out` may be `x`
  void linear(const Linear& linear, const float* x, Index rows, float* out, bool accumulate = false) const;
  // out = f(x), times `gated` unless that is null.
  void activate(Activation kind, Rows x, Rows gated, Index rows, Index width, float* out) const;

  // Moves the given rows, which are in rising order, to the top.
  static void keep_rows(std::span<const int32_t> rows, Index width, float* x);

  // Works out RoPE's angles for these rows, once for all layers.
  void set_rotations(std::span<const Rope> ropes, std::span<const int32_t> positions,
                     std::span<const int32_t> are_long);

  // Runs the mixer of the layer at `index`, and appends to the caches. It overwrites `in`.
  void mix(const Model<CpuOps>::Layer& layer, Index index, Segments segments, float* in, float* out);

  void choose_experts(const Model<CpuOps>::Experts& experts, const float* x, Index rows);
  // Those that were last chosen. If they have a shared gate, `out` holds the shared expert's output at first.
  // Otherwise it may be `x`.
  void run_experts(const Model<CpuOps>::Experts& experts, Activation activation, const float* x, Index rows,
                   float* out);

 private:
  using Attention = Model<CpuOps>::Attention;

  // An expert, and one of its rows: the row's place among all rows' choices.
  using Choice = std::pair<int32_t, int32_t>;

  static const Segment<KvCache>& segment_of(Segments segments, Index row);
  void for_each_row(Index rows, FunctionRef<void(Index)> body) const;
  void for_each_run(Index count, FunctionRef<void(Index first, Index count)> body) const;

  void run(const Attention& attention, Index layer, Segments segments, float* in, float* out) const;
  void prepare_head(float* head, const Attention& attention, const Norm* norm, Index row, float scale) const;

  // In recurrent.cpp.
  void run(const Model<CpuOps>::DeltaNet& net, Index layer, Segments segments, float* in, float* out);
  void run(const Model<CpuOps>::GatedConvolution& mixer, Index layer, Segments segments, float* in, float* out);
  // `finish` takes each row's result while it is in the cache. The history starts the layer's state.
  void convolve(const Convolution& convolution, Index layer, Segments segments, Rows x,
                FunctionRef<void(Index row, float* values)> finish) const;

  // In experts.cpp.
  void run_expert(const Model<CpuOps>::Mlp& mlp, Activation activation, std::span<const Choice> choices, Index chosen,
                  const float* x, const ThreadTeam& team) const;

  const RowOps* ops_;
  ThreadTeam team_;
  std::vector<Buffer> workspaces_;
  std::vector<std::vector<float>> rotations_;  // for each of the model's tables: [rows][cosines, then sines]
  std::vector<Index> rotated_;                 // and how many dimensions it turns
  Buffer scratch_;
  std::vector<Choice> choices_;  // by expert
  std::vector<float> shares_;    // [rows][chosen]
  std::vector<std::span<const Choice>> groups_;
};

CacheFormat cache_format(const Model<CpuOps>& model, FloatType type);

}  // namespace woq
