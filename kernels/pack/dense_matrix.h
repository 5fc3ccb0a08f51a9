#pragma once

#include "base/thread_team.h"
#include "pack/layout.h"
#include "pack/panel_store.h"

namespace woq {

// An unquantized [n, k] weight, kept in its own float type and laid out as [panels][k][16 outputs].
class DenseMatrix {
 public:
  DenseMatrix(const std::byte* values, Index n, Index k, FloatType type, const ThreadTeam& team);
  // Throws std::invalid_argument if the arguments don't fit each other.
  DenseMatrix(const Form& form, SavedPanels saved);

  [[nodiscard]] Form form() const { return {Form::kDense, n_, k_, static_cast<Index>(type_)}; }
  [[nodiscard]] Index n() const { return n_; }
  [[nodiscard]] Index k() const { return k_; }
  [[nodiscard]] FloatType type() const { return type_; }
  [[nodiscard]] Index panel_bytes() const { return k_ * kPanel * size_of(type_); }
  [[nodiscard]] const std::byte* panel(Index index) const { return data_.data() + index * panel_bytes(); }
  [[nodiscard]] Index bytes() const { return ceil_div(n_, kPanel) * panel_bytes(); }

  void read_row(Index row, float* out) const;

 private:
  Index n_, k_;
  FloatType type_;
  PanelStore data_;
};

}  // namespace woq
