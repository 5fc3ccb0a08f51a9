#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "cpu/kernel.h"

namespace woq {

constexpr Index kMaxHeadSize = 512;
constexpr Index kKeyChunk = 128;  // positions that attention takes at once

// The format of one layer's part of a sequence's cache.
struct LayerFormat {
  Index heads = 0, head_size = 0;     // the number and size of the KV heads
  FloatType type = FloatType::kFp16;  // may also be kFp32 or kByte
  Index window = 0;
  Index ring = 0;          // with a window, the ring buffer's size in positions: a multiple of kKeyChunk
  Index state_floats = 0;  // the size of a recurrent layer's state
  Index guess_floats = 0;  // what such a layer keeps for each guess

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
  // The factors for one position's stored key and value. They are 1 unless those are bytes, or out of fp16's range.
  struct Scales {
    float key = 1, value = 1;
  };

  // A recurrent state can't be rewound, so it never takes in a guess. It stays at `position`, and the mixer's inputs
  // from there on are kept. The next step feeds the mixer those that the cache still holds once more.
  struct Unsettled {
    Index position = 0;
    std::vector<float> inputs;
  };

  KvCache(CacheFormat format, Index capacity);

  [[nodiscard]] const CacheFormat& format() const { return format_; }
  [[nodiscard]] Index capacity() const { return capacity_; }
  [[nodiscard]] Index length() const { return length_; }
  void set_length(Index length) {
    length_ = length;
    written_ = length == 0 ? 0 : larger(written_, length);
  }
  // Whether the cache can be cut to `length`. A recurrent state loses only guesses, and a ring has lost old positions.
  [[nodiscard]] bool can_truncate(Index length) const;

  // Copies a cache of the same format, whose contents must fit, so that a shared prefix is computed once.
  void copy_from(const KvCache& other);

  // A head's positions must be written in order.
  void write(Index layer, Index head, Index position, const float* key, const float* value, const RowOps& ops);

  // Returns a layer's recurrent state, which is undefined while the cache is empty.
  [[nodiscard]] float* state(Index layer) const { return reinterpret_cast<float*>(data_.data() + starts_[layer]); }
  [[nodiscard]] Unsettled& unsettled(Index layer) { return unsettled_[layer]; }
  [[nodiscard]] std::byte* keys(Index layer, Index head) const {
    return data_.data() + starts_[layer] + format_[layer].state_bytes() + head * format_[layer].head_bytes(capacity_);
  }
  [[nodiscard]] std::byte* values(Index layer, Index head) const {
    return keys(layer, head) + format_[layer].panels(capacity_) * format_[layer].key_panel_bytes();
  }
  // Returns each slot's scales, up to the last that isn't 1. In fp16 the result is empty for nearly all models.
  [[nodiscard]] std::span<const Scales> scales(Index layer, Index head) const { return scales_[layer][head]; }

  bool is_long = false;             // whether this sequence uses Rope::long_frequencies
  Index first_guess = PTRDIFF_MAX;  // the first position that a later truncation may remove

 private:
  CacheFormat format_;
  Index capacity_;
  Index length_ = 0, written_ = 0;  // written_ is the greatest length since the cache was last empty
  std::vector<Index> starts_;
  Buffer data_;
  std::vector<std::vector<std::vector<Scales>>> scales_;
  std::vector<Unsettled> unsettled_;
};

}  // namespace woq
