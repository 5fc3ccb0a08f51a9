// Calibration's large products. No result depends on the threads.
#pragma once

#include <memory>
#include <new>

#include "base/thread_team.h"
#include "solve/solver_kernels.h"

namespace woq {

// One side of a product, as pieces: [panels][slices].
class Operand {
 public:
  Operand(const Strided& values, const ProductKernel& kernel, const ThreadTeam& team);

  [[nodiscard]] Index lanes() const { return lanes_; }
  [[nodiscard]] Index depth() const { return depth_; }

  // out[lanes, other.lanes] is set to this * other^T, or has it added. With `lower`, for a symmetric result, what
  // lies above the diagonal may be left out.
  void multiply(const Operand& other, float* out, bool accumulate, bool lower, const ThreadTeam& team) const;

 private:
  [[nodiscard]] Index depth_of(Index slice) const { return smaller(slice_depth_, depth_ - slice * slice_depth_); }
  [[nodiscard]] std::byte* piece(Index panel, Index slice) const {
    return data_.get() + (panel * slices_ + slice) * piece_bytes(slice_depth_);
  }

  struct Free {
    void operator()(std::byte* data) const { ::operator delete(data, std::align_val_t{64}); }
  };

  const ProductKernel* kernel_;
  Index lanes_, depth_;
  Index slice_depth_, slices_;
  // Not a Buffer: operands come and go by the thousand, and the heap hands back pages that are already mapped.
  std::unique_ptr<std::byte, Free> data_;
};

}  // namespace woq
