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

  struct Norm {
    std::vector<float> weight, bias;  // of one length
    float epsilon;
    bool centred;  // LayerNorm, and not RMSNorm

    [[nodiscard]] Index width() const { return std::ssize(weight); }
    [[nodiscard]] Normalization view() const { return {weight.data(), bias.data(), epsilon, centred}; }
  };

  CpuOps(const RowOps& ops, int threads) : ops_(&ops), team_(threads) {}

  // Memory that lasts as long as this object.
  float* workspace(Index floats) { return workspaces_.emplace_back().reserve<float>(floats); }
  static void read(const float* from, Index count, float* host);

  void look_up(const Linear& table, std::span<const int32_t> indices, Index offset, float* out) const;
  static void add(const float* x, Index count, float* to);
  void norm(const Norm& norm, const float* x, Index rows, float* out) const;  // `out` may be `x`
  void linear(const Linear& linear, const float* x, Index rows, float* out, bool accumulate = false) const;
  void activate(Activation kind, bool gated, const float* x, Index rows, Index width, float* out) const;

  // Moves the given rows, which are in rising order, to the top.
  static void keep_rows(std::span<const int32_t> rows, Index width, float* x);

  // Works out RoPE's angles for these rows, once for all layers.
  void set_rotations(std::span<const float> frequencies, float gain, std::span<const int32_t> positions);

  // Normalizes and rotates `qkv` in place, appends to the caches, and attends.
  void attend(const Model<CpuOps>& model, Index layer, std::span<const Segment<KvCache>> segments, float* qkv,
              float* out) const;

 private:
  void for_each_row(Index rows, FunctionRef<void(Index)> body) const;
  void prepare_head(float* head, Index size, const Norm* norm, Index row, float scale) const;

  const RowOps* ops_;
  ThreadTeam team_;
  std::vector<Buffer> workspaces_;
  std::vector<float> rotations_;  // [rows][cosines, then sines]; empty without RoPE
};

}  // namespace woq
