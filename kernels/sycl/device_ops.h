// The decoder's back end for a SYCL device. Its calls only queue work; see ops/cpu_ops.h for what each does.
#pragma once

#include "decoder/model.h"
#include "sycl/kv_pool.h"
#include "sycl/linear.h"

namespace woq::device {

class DeviceOps {
 public:
  using Linear = device::Linear;
  using Cache = KvCache;
  static constexpr bool kHasExperts = false;
  static constexpr bool kHasGatedLinear = false;

  struct Norm {
    Memory<float> values;  // the weight, then the bias
    Index size;
    float epsilon;
    bool centred;

    [[nodiscard]] Index width() const { return size; }
    [[nodiscard]] Normalization view() const { return {values.get(), values.get() + size, epsilon, centred}; }
  };

  DeviceOps(std::shared_ptr<Device> device, std::span<const Rope> ropes, Index widest_input);

  [[nodiscard]] Device& device() const { return *device_; }

  float* workspace(Index floats) { return workspaces_.emplace_back(device_->allocate<float>(floats)).get(); }
  // Copies to the host, or within the device if `keep_outputs` is set.
  void read(const float* from, Index count, float* to) const;
  bool keep_outputs = false;

  void look_up(const Linear& table, std::span<const int32_t> indices, Index offset, float* out) const;
  void add(const float* x, float gain, Index count, float* to) const;
  void scale(float gain, Index count, float* x) const;
  void cap(float cap, Index count, float* x) const;
  void norm(const Norm& norm, const float* x, Index rows, float* out) const;
  void linear(const Linear& linear, const float* x, Index rows, float* out, bool accumulate = false) const;
  void activate(Activation kind, Rows x, Rows gated, Index rows, Index width, float* out) const;
  void keep_rows(std::span<const int32_t> rows, Index width, float* x) const;
  void set_rotations(std::span<const Rope> ropes, std::span<const int32_t> positions,
                     std::span<const int32_t> are_long);
  // Plain attention is the only mixer that a device supports.
  void mix(const Model<DeviceOps>::Layer& weights, Index layer, std::span<const Segment<KvCache>> segments, float* qkv,
           float* out);

  // Copies the contents of `from` to `to`, which must be in the same pool.
  void copy_cache(const KvCache& from, KvCache& to) const;

  // Writes each row's argmax (the first if tied, -1 if not finite) to `best`, and its logsumexp to `log_totals`.
  void summarize(const float* logits, Index rows, Index vocabulary, int32_t* best, float* log_totals) const;
  // Replaces each row's logsumexp in `log_totals` with the log-probability of that row's token.
  void pick(const float* logits, Index rows, Index vocabulary, const int32_t* tokens, float* log_totals) const;

 private:
  struct Rotations {
    Memory<float> frequencies;  // the frequencies for short sequences, then LongRoPE's for long ones
    Index half;
    float* values;  // [rows][cosines, then sines]
  };

  void normalize(const Norm& norm, Rows input, Index rows, float* out) const;  // `out` has the same stride

  std::shared_ptr<Device> device_;
  std::vector<Memory<float>> workspaces_;
  std::vector<Rotations> rotations_;
  float* scratch_ = nullptr;
  Memory<int32_t> indices_, positions_, first_slots_;  // one for each row
  std::vector<int32_t> slots_on_host_;
};

// A row's mean and inverse deviation, for a norm. `sum` adds a value over the `stride` work-items that share the row.
struct RowScaling {
  float mean, factor;

  template <class Sum>
  RowScaling(const Normalization& norm, const float* x, int count, int item, int stride, const Sum& sum) {
    float total = 0;
    for (int i = item; norm.centred && i < count; i += stride) total += x[i];
    mean = sum(total) / static_cast<float>(count);
    total = 0;
    for (int i = item; i < count; i += stride) total += (x[i] - mean) * (x[i] - mean);
    factor = sycl::rsqrt(sum(total) / static_cast<float>(count) + norm.epsilon);
  }

  [[nodiscard]] float apply(const Normalization& norm, float x, int i) const {
    return (x - mean) * factor * norm.weight[i] + norm.bias[i];
  }
};

}  // namespace woq::device
