// The keys and values of all sequences, in memory that is allocated once.
#pragma once

#include <map>

#include "decoder/model.h"
#include "sycl/device.h"

namespace woq::device {

// One layer's keys and values. A feature is one component of one head. Keys are [feature][slot] and values
// [slot][feature], so that neighbouring work-items read neighbouring values in both of attention's products.
struct KvLayer {
  std::byte *keys, *values;
  Index slots, features;
  FloatType type;  // fp16, or fp32

  [[nodiscard]] float read(const std::byte* from, Index index) const {
    if (type == FloatType::kFp32) return reinterpret_cast<const float*>(from)[index];
    return from_fp16(reinterpret_cast<const uint16_t*>(from)[index]);
  }
  void write(std::byte* to, Index index, float value) const {
    if (type == FloatType::kFp32) {
      reinterpret_cast<float*>(to)[index] = value;
    } else {
      constexpr uint16_t kNaN = 0x7e00;  // marks an overflow. Unlike infinity, NaN is sure to reach the output
      reinterpret_cast<uint16_t*>(to)[index] = larger(value, -value) <= 65504 ? to_fp16(value) : kNaN;
    }
  }
};

class KvPool {
 public:
  KvPool(Device& device, Index layers, Index features, Index slots, FloatType type)
      : slots_(slots), features_(features), type_(type) {
    for (Index i = 0; i < 2 * layers; ++i)
      memory_.push_back(device.allocate<std::byte>(slots * features * size_of(type)));
  }

  [[nodiscard]] Index layers() const { return std::ssize(memory_) / 2; }
  [[nodiscard]] KvLayer layer(Index index) const {
    return {memory_[2 * index].get(), memory_[2 * index + 1].get(), slots_, features_, type_};
  }

  // Reserves `count` consecutive free slots, and returns the first.
  Index take(Index count) {
    const std::scoped_lock one_caller(mutex_);
    Index first = 0;
    for (const auto& [start, length] : taken_) {
      if (start - first >= count) break;
      first = start + length;
    }
    if (first + count > slots_) throw std::invalid_argument("the planned context is full");
    taken_[first] = count;
    return first;
  }

  void give_back(Index first) {
    const std::scoped_lock one_caller(mutex_);
    taken_.erase(first);
  }

 private:
  Index slots_, features_;
  FloatType type_;
  std::vector<Memory<std::byte>> memory_;
  std::map<Index, Index> taken_;
  std::mutex mutex_;
};

// One sequence's run of slots.
class KvCache {
 public:
  KvCache(std::shared_ptr<KvPool> pool, Index capacity)
      : pool_(std::move(pool)), first_slot_(pool_->take(capacity)), capacity_(capacity) {}
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;
  ~KvCache() { pool_->give_back(first_slot_); }

  [[nodiscard]] const KvPool& pool() const { return *pool_; }
  [[nodiscard]] Index first_slot() const { return first_slot_; }
  [[nodiscard]] Index capacity() const { return capacity_; }
  [[nodiscard]] Index length() const { return length_; }
  void set_length(Index length) { length_ = length; }
  [[nodiscard]] bool can_truncate(Index length) const { return length >= 0 && length <= length_; }

  bool is_long = false;  // whether this sequence uses Rope::long_frequencies

 private:
  std::shared_ptr<KvPool> pool_;
  Index first_slot_, capacity_;
  Index length_ = 0;
};

}  // namespace woq::device
