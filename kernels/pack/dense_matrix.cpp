#include "pack/dense_matrix.h"

namespace woq {
namespace {

template <class Bits>
void fill_panel(const std::byte* rows, Index count, Index k, std::byte* panel) {
  for (Index i = 0; i < k; ++i) {
    for (Index lane = 0; lane < kPanel; ++lane, panel += sizeof(Bits)) {
      write_as(panel, lane < count ? read_as<Bits>(rows + (lane * k + i) * sizeof(Bits)) : Bits{0});
    }
  }
}

}  // namespace

DenseMatrix::DenseMatrix(const std::byte* values, Index n, Index k, FloatType type, const ThreadTeam& team)
    : n_(n), k_(k), type_(type) {
  std::byte* data = data_.allocate(bytes());
  const auto fill = type == FloatType::kFp32 ? fill_panel<uint32_t> : fill_panel<uint16_t>;
  team.for_each(ceil_div(n, kPanel), [&](Index index) {
    fill(values + index * panel_bytes(), n - index * kPanel, k, data + index * panel_bytes());
  });
}

DenseMatrix::DenseMatrix(const Form& form, SavedPanels saved)
    : n_(form.n), k_(form.k), type_(static_cast<FloatType>(form.float_type)) {
  form.check();
  data_ = PanelStore(std::move(saved), bytes());
}

void DenseMatrix::read_row(Index row, float* out) const {
  for (Index i = 0; i < k_; ++i) out[i] = read_float(panel(row / kPanel), i * kPanel + row % kPanel, type_);
}

}  // namespace woq
