#include "solve/product.h"

#include <algorithm>

namespace woq {

Operand::Operand(const Strided& values, const ProductKernel& kernel, const ThreadTeam& team)
    : kernel_(&kernel),
      lanes_(values.lanes),
      depth_(values.depth),
      slice_depth_(round_up(ceil_div(depth_, ceil_div(depth_, kPieceDepth)), kPanel)),
      slices_(ceil_div(depth_, slice_depth_)) {
  const Index panels = ceil_div(lanes_, kPanel);
  const auto bytes = static_cast<size_t>(panels * slices_ * piece_bytes(slice_depth_));
  data_.reset(static_cast<std::byte*>(::operator new(bytes, std::align_val_t{64})));
  const bool across = values.lane_stride == 1;  // if so, items are ordered by slice, to read memory in sequence
  team.for_each(panels * slices_, [&](Index item) {
    const Index panel = across ? item % panels : item / slices_;
    const Index slice = across ? item / panels : item % slices_;
    Strided part = values;
    part.data += panel * kPanel * values.lane_stride + slice * slice_depth_ * values.depth_stride;
    part.lanes = std::min(kPanel, lanes_ - panel * kPanel);
    part.depth = depth_of(slice);
    kernel.pack(part, piece(panel, slice));
  });
}

void Operand::multiply(const Operand& other, float* out, bool accumulate, bool lower, const ThreadTeam& team) const {
  constexpr Index kSide = 4 * kPanel;
  // Tiles go down a band of this operand before they move across, so `other` is read from memory once for each band.
  const Index band = std::min<Index>(8, ceil_div(lanes_, kSide));
  const Index across = ceil_div(other.lanes_, kSide);
  team.for_each(round_up(ceil_div(lanes_, kSide), band) * across, [&](Index item) {
    const Index top = (item / (band * across) * band + item % band) * kSide;
    const Index left = item / band % across * kSide;
    if (top >= lanes_ || (lower && left > top)) return;
    const Index rows = std::min(kSide, lanes_ - top);
    const Index columns = std::min(kSide, other.lanes_ - left);
    alignas(64) float sums[kSide * kSide] = {};
    for (Index slice = 0; slice < slices_; ++slice) {
      kernel_->multiply(pieces(top, rows, slice), other.pieces(left, columns, slice), {sums, kSide});
    }
    for (Index row = 0; row < rows; ++row) {
      const float* from = sums + row * kSide;
      float* to = out + (top + row) * other.lanes_ + left;
      if (accumulate) {
        for (Index column = 0; column < columns; ++column) to[column] += from[column];
      } else {
        std::copy_n(from, columns, to);
      }
    }
  });
}

}  // namespace woq
