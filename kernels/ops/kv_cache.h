#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "cpu/kernel.h"

namespace woq {

struct CacheFormat {
  Index layers, heads, head_size;
  FloatType type;  // fp16, or fp32

  bool operator==(const CacheFormat&) const = default;
  [[nodiscard]] Index value_bytes() const { return round_up(head_size, kPanel) * size_of(type); }
  [[nodiscard]] Index key_panel_bytes() const { return head_size * kPanel * size_of(type); }
  [[nodiscard]] Index head_bytes(Index capacity) const {
    return ceil_div(capacity, kPanel) * (key_panel_bytes() + kPanel * value_bytes());
  }
};

// One sequence's keys and values, head by head. Both are laid out as the right-hand side of attention's products:
// keys as [16 positions at a time][head_size][16], and values as [position][head_size, padded to 16].
class KvCache {
 public:
  // What one position's stored key and value must be multiplied by, where fp16 can't hold them as they are.
  struct Scales {
    float key = 1, value = 1;
  };

  KvCache(const CacheFormat& format, Index capacity);

  [[nodiscard]] const CacheFormat& format() const { return format_; }
  [[nodiscard]] Index capacity() const { return capacity_; }
  [[nodiscard]] Index length() const { return length_; }
  void set_length(Index length) { length_ = length; }

  // Becomes a copy of a cache of the same format that fits, so that a shared context is computed once.
  void copy_from(const KvCache& other);

  // A head's positions must be written in order.
  void write(Index layer, Index head, Index position, const float* key, const float* value, const RowOps& ops);

  [[nodiscard]] std::byte* keys(Index layer, Index head) const {
    return data_.data() + (layer * format_.heads + head) * format_.head_bytes(capacity_);
  }
  [[nodiscard]] std::byte* values(Index layer, Index head) const {
    return keys(layer, head) + ceil_div(capacity_, kPanel) * format_.key_panel_bytes();
  }
  // By position, up to the last one that has any. For nearly all models that is none.
  [[nodiscard]] std::span<const Scales> scales(Index layer, Index head) const {
    return scales_[layer * format_.heads + head];
  }

 private:
  CacheFormat format_;
  Index capacity_;
  Index length_ = 0;
  Buffer data_;
  std::vector<std::vector<Scales>> scales_;
};

constexpr Index kMaxHeadSize = 512;

}  // namespace woq
