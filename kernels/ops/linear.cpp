#include "ops/linear.h"

#include <algorithm>
#include <stdexcept>

namespace woq {
namespace {

// Calls deliver(the row's offset in the block, its place in `out`) for each row of a block.
template <class Deliver>
void deliver_rows(const OutputBlock& block, float* out, Index stride, const Deliver& deliver) {
  constexpr Index kRowsAhead = 6;
  for (Index row = 0; row < block.rows; ++row) {
    float* to = out + (block.first_row + row) * stride + block.first_column;
    // The rows of `out` are too far apart for the hardware to prefetch.
    for (Index column = 0; row + kRowsAhead < block.rows && column < block.columns; column += kPanel) {
      WOQ_PREFETCH(to + kRowsAhead * stride + column);
    }
    deliver(row * block.stride, to);
  }
}

void multiply_dense(const DenseMatrix& weight, const float* x, Index m, const float* bias, const RowOps& ops,
                    const ThreadTeam& team, Epilogue epilogue) {
  constexpr Index kRows = 48;
  constexpr Index kColumns = 4 * kPanel;
  const Index column_items = ceil_div(weight.n(), kColumns);
  team.for_each(ceil_div(m, kRows) * column_items, [&](Index item) {
    alignas(64) float sums[kRows * kColumns];
    const Index row = item / column_items * kRows;
    const Index column = item % column_items * kColumns;
    const OutputBlock block = {row,     std::min(kRows, m - row), column, std::min(kColumns, weight.n() - column), sums,
                               kColumns};
    ops.dense({.x = x + row * weight.k(),
               .x_stride = weight.k(),
               .rows = block.rows,
               .k = weight.k(),
               .panels = weight.panel(column / kPanel),
               .type = weight.type(),
               .panel_count = ceil_div(block.columns, kPanel),
               .panel_bytes = weight.panel_bytes(),
               .input_bytes = kPanel * size_of(weight.type()),
               .out = sums,
               .out_stride = kColumns});
    for (Index r = 0; bias != nullptr && r < block.rows; ++r) {
      for (Index c = 0; c < block.columns; ++c) sums[r * kColumns + c] += bias[column + c];
    }
    epilogue(block);
  });
}

}  // namespace

void Linear::append(std::shared_ptr<const PackedMatrix> weight, const GemmKernel& kernel, std::vector<float> bias,
                    bool two_terms) {
  const Layout layout = weight->layout();
  append({std::move(weight), &kernel, nullptr, std::move(bias), two_terms}, layout.n, layout.k);
}

void Linear::append(std::shared_ptr<const DenseMatrix> weight, std::vector<float> bias) {
  const Index n = weight->n();
  const Index k = weight->k();
  append({nullptr, nullptr, std::move(weight), std::move(bias)}, n, k);
}

void Linear::append(Part part, Index n, Index k) {
  if ((!parts_.empty() && k != inputs_) || (!part.bias.empty() && std::ssize(part.bias) != n)) {
    throw std::invalid_argument("a linear's parts and biases do not fit each other");
  }
  part.first_output = outputs_;
  parts_.push_back(std::move(part));
  inputs_ = k;
  outputs_ += n;
}

void Linear::multiply(const float* x, Index rows, bool in_halves, const RowOps& ops, const ThreadTeam& team,
                      Epilogue epilogue) const {
  for (const Part& part : parts_) {
    const auto deliver = [&](OutputBlock block) {
      block.first_column += part.first_output;
      epilogue(block);
    };
    const float* bias = part.bias.empty() ? nullptr : part.bias.data();
    if (part.packed) {
      Matmul{*part.kernel, team, part.two_terms, in_halves}(x, rows, inputs_, *part.packed, bias, deliver);
    } else {
      multiply_dense(*part.dense, x, rows, bias, ops, team, deliver);
    }
  }
}

void Linear::apply(const float* x, Index rows, float* out, bool accumulate, const RowOps& ops,
                   const ThreadTeam& team) const {
  multiply(x, rows, false, ops, team, [&](const OutputBlock& block) {
    deliver_rows(block, out, outputs_, [&](Index at, float* to) {
      if (accumulate) {
        ops.add_scaled(block.data + at, 1, block.columns, to);
      } else {
        std::copy_n(block.data + at, block.columns, to);
      }
    });
  });
}

bool Linear::can_gate() const {
  return parts_.size() == 1 && parts_[0].packed && !parts_[0].two_terms && outputs_ % (2 * kPanel) == 0;
}

void Linear::apply_gated(const float* x, Index rows, Activation activation, float* out, const RowOps& ops,
                         const ThreadTeam& team) const {
  multiply(x, rows, true, ops, team, [&](const OutputBlock& block) {
    deliver_rows(block, out, outputs_ / 2, [&](Index at, float* to) {
      ops.activate(activation, block.data + at, block.second_half + at, block.columns, to);
    });
  });
}

void Linear::read_row(Index row, float* out) const {
  const Part& part =
      *std::find_if(parts_.rbegin(), parts_.rend(), [&](const Part& p) { return p.first_output <= row; });
  part.packed ? part.packed->read_row(row - part.first_output, out)
              : part.dense->read_row(row - part.first_output, out);
}

}  // namespace woq
