#pragma once

#include <memory>
#include <span>
#include <stdexcept>

#include "base/buffer.h"

namespace woq {

// Raise this whenever the panels or the form of any matrix change, since saved ones are then stale.
constexpr int kLayoutVersion = 1;
constexpr Index kLongestSide = Index{1} << 28;  // so that no size in bytes overflows

// The numbers from which a matrix's layout follows. They are saved beside its panels.
struct Form {
  enum Kind : uint8_t { kDense, kCheckpoint, kFirstGgufType };
  Index kind, n, k;
  Index float_type;  // of a dense matrix's values, or of scales
  Index bits = 0, span_steps = 0, has_zeros = 0;

  // Throws std::invalid_argument unless the fields that every kind has are in range.
  void check() const {
    if (n <= 0 || k <= 0 || n > kLongestSide || k > kLongestSide) {
      throw std::invalid_argument("a weight's sides must be from 1 to 2^28");
    }
    if (float_type < 0 || float_type > static_cast<Index>(FloatType::kFp16)) {
      throw std::invalid_argument("a saved matrix has an unknown float type");
    }
  }
};

// Panels that were saved earlier, such as a part of a mapped file. `owner` keeps them valid.
struct SavedPanels {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
};

// The memory of a matrix's panels: its own, or saved panels that it only reads.
class PanelStore {
 public:
  PanelStore() = default;
  PanelStore(SavedPanels saved, Index expected_bytes) : saved_(std::move(saved)) {
    if (std::ssize(saved_.bytes) != expected_bytes) throw std::invalid_argument("saved panels have the wrong size");
  }

  std::byte* allocate(Index bytes) {
    std::byte* data = own_.reserve(bytes);
    saved_ = {{data, static_cast<size_t>(bytes)}, nullptr};
    return data;
  }

  [[nodiscard]] const std::byte* data() const { return saved_.bytes.data(); }

 private:
  Buffer own_;
  SavedPanels saved_;
};

}  // namespace woq
