#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "cpu/kernel.h"

namespace woq {

constexpr Index kMaxHeadSize = 512;
constexpr Index kKeyChunk = 128;  // positions that attention takes at once

// What one layer keeps of a sequence.
struct LayerFormat {
  Index heads = 0, head_size = 0;     // of keys and values
  FloatType type = FloatType::kFp16;  // or fp32, or bytes
  Index window = 0;
  Index ring = 0;          // with a window: the positions that are kept, a multiple of kKeyChunk
  Index state_floats = 0;  // of a recurrent layer

  bool operator==(const LayerFormat&) const = default;
  [[nodiscard]] Index value_bytes() const { return round_up(head_size, kPanel) * size_of(type); }
  [[nodiscard]] Index key_panel_bytes() const { return head_size * kPanel * size_of(type); }
  [[nodiscard]] Index slot(Index position) const { return ring == 0 ? position : position % ring; }
  [[nodiscard]] Index panels(Index positions) const {
    return ceil_div(ring == 0 ? positions : smaller(positions, ring), kPanel);
  }
  [[nodiscard]] Index head_bytes(Index capacity) const {
    return panels(capacity) * (key_panel_bytes() + kPanel * value_bytes());
  }
  [[nodiscard]] Index state_bytes() const { return round_up(state_floats, kPanel) * size_of(FloatType::kFp32); }
  [[nodiscard]] Index bytes(Index capacity) const { return state_bytes() + heads * head_bytes(capacity); }
  [[nodiscard]] Index scale_bytes(Index capacity) const {
    return type == FloatType::kByte ? heads * panels(capacity) * kPanel * 2 * size_of(FloatType::kFp32) : 0;
  }
};

using CacheFormat = std::vector<LayerFormat>;

// One sequence's keys and values, head by head, and its recurrent states. Keys and values are laid out as the
// right-hand side of attention's products: keys as [16 slots at a time][head_size][16], and values as
// [slot][head_size, padded to 16].
class KvCache {
 public:
  // What one position's stored key and value must be multiplied by: as bytes, or where fp16 can't hold them.
  struct Scales {
    float key = 1, value = 1;
  };

  KvCache(CacheFormat format, Index capacity);

  [[nodiscard]] const CacheFormat& format() const { return format_; }
  [[nodiscard]] Index capacity() const { return capacity_; }
  [[nodiscard]] Index length() const { return length_; }
  void set_length(Index length) {
    length_ = length;
    written_ = length == 0 ? 0 : larger(written_, length);
  }
  // A recurrent state can't go back, and a ring has lost what is long past.
  [[nodiscard]] bool can_truncate(Index length) const;

  // Becomes a copy of a cache of the same format that fits, so that a shared context is computed once.
  void copy_from(const KvCache& other);

  // A head's positions must be written in order.
  void write(Index layer, Index head, Index position, const float* key, const float* value, const RowOps& ops);

  // It means nothing while the cache is empty.
  [[nodiscard]] float* state(Index layer) const { return reinterpret_cast<float*>(data_.data() + starts_[layer]); }
  [[nodiscard]] std::byte* keys(Index layer, Index head) const {
    return data_.data() + starts_[layer] + format_[layer].state_bytes() + head * format_[layer].head_bytes(capacity_);
  }
  [[nodiscard]] std::byte* values(Index layer, Index head) const {
    return keys(layer, head) + format_[layer].panels(capacity_) * format_[layer].key_panel_bytes();
  }
  // By slot, up to the last one that has any. In fp16, for nearly all models, that is none.
  [[nodiscard]] std::span<const Scales> scales(Index layer, Index head) const { return scales_[layer][head]; }

  bool is_long = false;  // see Rope

 private:
  CacheFormat format_;
  Index capacity_;
  Index length_ = 0, written_ = 0;  // the second is the most that it has held
  std::vector<Index> starts_;
  Buffer data_;
  std::vector<std::vector<std::vector<Scales>>> scales_;
};

}  // namespace woq
