#include "ops/kv_cache.h"

#include <algorithm>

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

KvCache::KvCache(const CacheFormat& format, Index capacity)
    : format_(format), capacity_(capacity), scales_(format.layers * format.heads) {
  data_.reserve(format.layers * format.heads * format.head_bytes(capacity));
}

void KvCache::copy_from(const KvCache& other) {
  length_ = other.length_;
  scales_ = other.scales_;
  for (Index layer = 0; layer < format_.layers; ++layer) {
    for (Index head = 0; head < format_.heads; ++head) {
      std::copy_n(other.keys(layer, head), ceil_div(length_, kPanel) * format_.key_panel_bytes(), keys(layer, head));
      std::copy_n(other.values(layer, head), length_ * format_.value_bytes(), values(layer, head));
    }
  }
}

void KvCache::write(Index layer, Index head, Index position, const float* key, const float* value, const RowOps& ops) {
  std::byte* key_panel = keys(layer, head) + position / kPanel * format_.key_panel_bytes();
  std::byte* value_row = values(layer, head) + position * format_.value_bytes();
  const Index size = format_.head_size;
  if (format_.type == FloatType::kFp32) return store(key, value, size, position % kPanel, key_panel, value_row);
  uint16_t halves[2][kMaxHeadSize];
  const Scales own{ops.narrow_to_fp16(key, size, halves[0]), ops.narrow_to_fp16(value, size, halves[1])};
  store(halves[0], halves[1], size, position % kPanel, key_panel, value_row);
  std::vector<Scales>& scales = scales_[layer * format_.heads + head];
  if (own.key != 1 || own.value != 1 || position < std::ssize(scales)) {
    scales.resize(position);
    scales.push_back(own);
  }
}

}  // namespace woq
