#pragma once

#include "base/thread_team.h"
#include "pack/gguf_types.h"
#include "pack/layout.h"
#include "pack/panel_store.h"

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

// A quantized weight as a GGUF stores it. Nothing in `blocks` is trusted.
struct GgufWeight {
  const GgufType& type;
  Index n;
  std::span<const uint8_t> blocks;    // n rows of whole blocks
  std::span<const uint8_t> codebook;  // the magnitudes of all its entries, for a type that has one
};

// A weight in the kernels' layout, which is about as large as in the file. It never changes once it is built.
class PackedMatrix {
 public:
  PackedMatrix(const StoredWeight& weight, const ThreadTeam& team);
  // These two throw std::invalid_argument if their arguments don't fit each other.
  PackedMatrix(const GgufWeight& weight, const ThreadTeam& team);
  PackedMatrix(const Form& form, SavedPanels saved);

  [[nodiscard]] const Form& form() const { return form_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const std::byte* panel(Index index) const { return data_.data() + index * layout_.panel_bytes; }
  [[nodiscard]] Index bytes() const { return layout_.panels * layout_.panel_bytes; }

  // Dequantizes the k weights of one output, as for an embedding lookup.
  void read_row(Index row, float* out) const;

 private:
  Form form_;
  Layout layout_;
  PanelStore data_;
};

}  // namespace woq
