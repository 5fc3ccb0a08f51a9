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
  static constexpr bool kHasGatedLinear = true;

  struct Norm {
    std::vector<float> weight, bias;  // both have the same length
    float epsilon;
    bool centred;  // true for LayerNorm, false for RMSNorm

    [[nodiscard]] Index width() const { return std::ssize(weight); }
    [[nodiscard]] Normalization view() const { return {weight.data(), bias.data(), epsilon, centred}; }
  };

  using Segments = std::span<const Segment<KvCache>>;

  CpuOps(const RowOps& ops, int threads) : ops_(&ops), team_(threads) {}

  // Allocates memory that lasts as long as this object.
  float* workspace(Index floats) { return workspaces_.emplace_back().reserve<float>(floats); }
  static void read(const float* from, Index count, float* host);

  void look_up(const Linear& table, std::span<const int32_t> indices, Index offset, float* out) const;
  void add(const float* x, float gain, Index count, float* to) const;
  void scale(float gain, Index count, float* x) const;
  void cap(float cap, Index count, float* x) const;
  void norm(const Norm& norm, const float* x, Index rows, float* out) const;  // `out` may be `x`
  void linear(const Linear& linear, const float* x, Index rows, float* out, bool accumulate = false) const;
  void gated_linear(const Linear& linear, Activation kind, const float* x, Index rows, float* out) const;
  // out = f(x), times `gated` unless that is null.
  void activate(Activation kind, Rows x, Rows gated, Index rows, Index width, float* out) const;

  // Moves the given rows, which are in ascending order, to the start of x.
  static void keep_rows(std::span<const int32_t> rows, Index width, float* x);

  // Computes RoPE's cosines and sines for these rows, once for all layers.
  void set_rotations(std::span<const Rope> ropes, std::span<const int32_t> positions,
                     std::span<const int32_t> are_long);

  // Runs the mixer of the layer at `index`, and appends to the caches. It overwrites `in`.
  void mix(const Model<CpuOps>::Layer& layer, Index index, Segments segments, float* in, float* out);

  void choose_experts(const Model<CpuOps>::Experts& experts, const float* x, Index rows);
  // Runs the experts that choose_experts last chose. With a shared gate, `out` must hold the shared expert's output on
  // entry. Otherwise `out` may be `x`.
  void run_experts(const Model<CpuOps>::Experts& experts, Activation activation, const float* x, Index rows,
                   float* out);

 private:
  using Attention = Model<CpuOps>::Attention;

  // An expert's index, and the index of this choice in the [rows][chosen] array of all choices.
  using Choice = std::pair<int32_t, int32_t>;

  static const Segment<KvCache>& segment_of(Segments segments, Index row);
  void for_each_row(Index rows, FunctionRef<void(Index)> body) const;
  void for_each_run(Index count, FunctionRef<void(Index first, Index count)> body) const;

  void run(const Attention& attention, Index layer, Segments segments, float* in, float* out) const;
  void prepare_head(float* head, const Attention& attention, const Norm* norm, Index row, float scale) const;

  // These four are defined in recurrent.cpp. The first runs a recurrent mixer, whose rows have `outputs` values, on
  // segments that it extends back to where their states are. See KvCache::Unsettled.
  void run_from_settled(Index layer, Segments segments, float* in, float* out, Index outputs,
                        FunctionRef<void(Segments, float* in, float* out)> mixer);
  void run(const Model<CpuOps>::DeltaNet& net, Index layer, Segments segments, float* in, float* out);
  void run(const Model<CpuOps>::GatedConvolution& mixer, Index layer, Segments segments, float* in, float* out);
  // Calls `finish` with each row's result while that is in the CPU's cache. Past inputs are kept at the start of the
  // layer's recurrent state.
  void convolve(const Convolution& convolution, Index layer, Segments segments, Rows x,
                FunctionRef<void(Index row, float* values)> finish) const;

  // This is defined in experts.cpp.
  void run_expert(const Model<CpuOps>::Mlp& mlp, Activation activation, std::span<const Choice> choices, Index chosen,
                  const float* x, const ThreadTeam& team) const;

  const RowOps* ops_;
  ThreadTeam team_;
  std::vector<Buffer> workspaces_;
  std::vector<std::vector<float>> rotations_;  // for each Rope: [rows][cosines, then sines]
  std::vector<Index> rotated_;                 // for each Rope: how many dimensions it rotates
  Buffer scratch_, extended_in_, extended_out_;
  std::vector<Segment<KvCache>> extended_;
  std::vector<Choice> choices_;  // sorted by expert
  std::vector<float> shares_;    // the router's weights, [rows][chosen]
  std::vector<std::span<const Choice>> groups_;
};

CacheFormat cache_format(const Model<CpuOps>& model, FloatType type);

}  // namespace woq
