// Calibration's large matrix products. No result depends on the number of threads.
#pragma once

#include <memory>
#include <new>

#include "base/thread_team.h"
#include "solve/solver_kernels.h"

namespace woq {

// One operand of a product, stored as [panels][slices] pieces. solver_kernels.h defines a piece.
class Operand {
 public:
  Operand(const Strided& values, const ProductKernel& kernel, const ThreadTeam& team);

  [[nodiscard]] Index lanes() const { return lanes_; }
  [[nodiscard]] Index depth() const { return depth_; }

  // Writes this * other^T to out[lanes, other.lanes], or adds it there if `accumulate` is set. With `lower`, for a
  // symmetric result, entries above the diagonal may be skipped.
  void multiply(const Operand& other, float* out, bool accumulate, bool lower, const ThreadTeam& team) const;

 private:
  [[nodiscard]] Index depth_of(Index slice) const { return smaller(slice_depth_, depth_ - slice * slice_depth_); }
  [[nodiscard]] std::byte* piece(Index panel, Index slice) const {
    return data_.get() + (panel * slices_ + slice) * piece_bytes(slice_depth_);
  }
  [[nodiscard]] Pieces pieces(Index first_lane, Index lanes, Index slice) const {
    return {piece(first_lane / kPanel, slice), slices_ * piece_bytes(slice_depth_), ceil_div(lanes, kPanel),
            depth_of(slice)};
  }

  struct Free {
    void operator()(std::byte* data) const { ::operator delete(data, std::align_val_t{64}); }
  };

  const ProductKernel* kernel_;
  Index lanes_, depth_;
  Index slice_depth_, slices_;
  // This is not a Buffer: thousands of operands are made and freed, and the heap reuses pages that are already mapped.
  std::unique_ptr<std::byte, Free> data_;
};

}  // namespace woq
