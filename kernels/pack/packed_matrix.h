#pragma once

#include "base/buffer.h"
#include "base/thread_team.h"
#include "pack/layout.h"

namespace woq {

// A quantized [n, k] weight as a checkpoint stores it, except that the zero points are unpacked to a byte each.
struct StoredWeight {
  Index n, k;
  int bits;
  Index group_size;  // a multiple of 32, or at least k
  FloatType scale_type;
  const std::byte* packed;  // [n, packed_row_bytes]
  const std::byte* scales;  // [n, groups]
  const uint8_t* zeros;     // [n, groups]; null for sym
};

// A weight in the kernels' layout, which is about as large as in the file. It never changes once it is built.
class PackedMatrix {
 public:
  PackedMatrix(const StoredWeight& weight, const ThreadTeam& team);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const std::byte* panel(Index index) const { return data_.data() + index * layout_.panel_bytes; }
  [[nodiscard]] Index bytes() const { return layout_.panels * layout_.panel_bytes; }

  // Dequantizes the k weights of one output, as for an embedding lookup.
  void read_row(Index row, float* out) const;

 private:
  Layout layout_;
  Buffer data_;
};

}  // namespace woq
