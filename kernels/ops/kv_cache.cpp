#include "ops/kv_cache.h"

#include <algorithm>
#include <utility>

namespace woq {
namespace {

template <class T>
void store(const T* key, const T* value, Index size, Index lane, std::byte* key_panel, std::byte* value_row) {
  auto* keys = reinterpret_cast<T*>(key_panel);
  auto* values = reinterpret_cast<T*>(value_row);
  if (lane == 0) std::fill_n(keys, size * kPanel, T{});  // products read whole panels
  for (Index i = 0; i < size; ++i) keys[i * kPanel + lane] = key[i];
  std::fill(std::copy_n(value, size, values), values + round_up(size, kPanel), T{});
}

}  // namespace

KvCache::KvCache(CacheFormat format, Index capacity)
    : format_(std::move(format)), capacity_(capacity), unsettled_(format_.size()) {
  Index bytes = 0;
  for (const LayerFormat& layer : format_) {
    starts_.push_back(std::exchange(bytes, bytes + layer.bytes(capacity)));
    for (std::vector<Scales>& scales : scales_.emplace_back(layer.heads)) {
      scales.reserve(layer.scale_bytes(capacity) / layer.heads / sizeof(Scales));
    }
  }
  data_.reserve(bytes);
}

bool KvCache::can_truncate(Index length) const {
  if (length == 0 || length == length_) return true;
  for (Index index = 0; index < std::ssize(format_); ++index) {
    const LayerFormat& layer = format_[index];
    const Index first_kept = layer.ring == 0 ? 0 : round_up(written_, kPanel) - layer.ring;
    if (first_kept > larger(length + 1 - layer.window, Index{0})) return false;
    if (layer.state_floats > 0 && length < unsettled_[index].position) return false;
  }
  return length > 0 && length < length_;
}

void KvCache::copy_from(const KvCache& other) {
  length_ = other.length_;
  written_ = other.written_;
  is_long = other.is_long;
  scales_ = other.scales_;
  unsettled_ = other.unsettled_;
  for (Index layer = 0; length_ > 0 && layer < std::ssize(format_); ++layer) {
    const LayerFormat& format = format_[layer];
    std::copy_n(other.state(layer), format.state_floats, state(layer));
    for (Index head = 0; head < format.heads; ++head) {
      const Index panels = format.panels(length_);
      std::copy_n(other.keys(layer, head), panels * format.key_panel_bytes(), keys(layer, head));
      std::copy_n(other.values(layer, head), panels * kPanel * format.value_bytes(), values(layer, head));
    }
  }
}

void KvCache::write(Index layer, Index head, Index position, const float* key, const float* value, const RowOps& ops) {
  const LayerFormat& format = format_[layer];
  std::byte* key_panel = keys(layer, head) + format.slot(position) / kPanel * format.key_panel_bytes();
  std::byte* value_row = values(layer, head) + format.slot(position) * format.value_bytes();
  const Index size = format.head_size;
  if (format.type == FloatType::kFp32) return store(key, value, size, position % kPanel, key_panel, value_row);
  Scales own;
  if (format.type == FloatType::kByte) {
    uint8_t bytes[2][kMaxHeadSize];
    own = {ops.narrow_to_bytes(key, size, bytes[0]), ops.narrow_to_bytes(value, size, bytes[1])};
    store(bytes[0], bytes[1], size, position % kPanel, key_panel, value_row);
  } else {
    uint16_t halves[2][kMaxHeadSize];
    own = {ops.narrow_to_fp16(key, size, halves[0]), ops.narrow_to_fp16(value, size, halves[1])};
    store(halves[0], halves[1], size, position % kPanel, key_panel, value_row);
  }
  std::vector<Scales>& scales = scales_[layer][head];
  const Index slot = format.slot(position);
  if (slot >= std::ssize(scales) && (own.key != 1 || own.value != 1)) scales.resize(slot + 1);
  if (slot < std::ssize(scales)) scales[slot] = own;
}

}  // namespace woq
