#include "sycl/linear.h"

#include <algorithm>

namespace woq::device {
namespace {

constexpr Index kMostGemvRows = 6;

// Dequantizes one step of one output, for a bit width that is known only at run time.
class StepReader {
 public:
  StepReader(const Matrix& weight, int panel, int lane, int step)
      : weight_(weight), words_(weight.step_words(panel * int{kLanes}, step) + lane) {
    if (weight.bits > 8) return;
    const Index grid = weight.grid_index(panel * int{kLanes}, step / weight.group_steps) + lane;
    scale_ = weight.scale(grid);
    zero_ = weight.zero(grid);
  }

  float operator[](int i) const {
    const int bits = weight_.bits;
    const int word = i * bits / 32;
    const int shift = i * bits % 32;
    uint32_t code = words_[word * kLanes] >> shift;
    if (bits == 32) return float_of(code);
    if (bits == 16) return Matrix::widened(static_cast<uint16_t>(code), weight_.type);
    if (shift + bits > 32) code |= words_[(word + 1) * kLanes] << (32 - shift);
    return static_cast<float>(static_cast<int>(code & ((1U << bits) - 1)) - zero_) * scale_;
  }

 private:
  const Matrix& weight_;
  const uint32_t* words_;
  float scale_ = 1;
  int zero_ = 0;
};

// Rounds activations as the CPU kernels do, but keeps them as floats, since the product of a few rows runs in fp32.
void round_activations(Device& device, const float* x, Index rows, Index k, Compute compute, int bits, float* out) {
  const auto limit = static_cast<float>(int8_limit(bits));
  device.queue().parallel_for(sycl::range<2>(rows, ceil_div(k, 32)), [=](sycl::id<2> id) {
    const Index first = static_cast<Index>(id[0]) * k + static_cast<Index>(id[1]) * 32;
    const Index last = smaller(first + 32, static_cast<Index>(id[0] + 1) * k);
    float largest = kTinyBlock;
    for (Index i = first; i < last; ++i) largest = larger(largest, sycl::fabs(x[i]));
    for (Index i = first; i < last; ++i) {
      out[i] = compute == Compute::kBf16 ? from_bf16(to_bf16(x[i]))
                                         : sycl::rint(x[i] * (limit / largest)) * (largest / limit);
    }
  });
}

}  // namespace

Linear::Linear(std::shared_ptr<Device> device, std::vector<Part> parts, Compute compute)
    : device_(std::move(device)), parts_(std::move(parts)), compute_(compute) {
  if (parts_.empty()) throw std::invalid_argument("a linear needs a part");
  for (const Part& part : parts_) {
    if (part.matrix.k != inputs()) throw std::invalid_argument("a linear's parts do not fit each other");
    outputs_ += part.matrix.n;
  }
}

void Linear::apply(const float* x, Index rows, float* out, bool accumulate, float* scratch) const {
  if (rows == 0) return;
  const bool is_few = rows <= kMostGemvRows;
  int rounded_for = 0;  // the width of the weights for which the scratch holds rounded activations
  for (const Part& part : parts_) {
    const Compute compute = part.matrix.bits <= 8 ? compute_ : Compute::kFp32;
    const bool reads_scratch = is_few && compute != Compute::kFp32;
    if (reads_scratch && rounded_for != part.matrix.bits) {
      rounded_for = part.matrix.bits;
      round_activations(*device_, x, rows, inputs(), compute, rounded_for, scratch);
    }
    const Product job = {part.matrix, reads_scratch ? scratch : x, static_cast<int>(rows), out, outputs_, accumulate};
    is_few ? gemv(*device_, job) : gemm(*device_, job, compute, scratch);
    out += part.matrix.n;
  }
}

void Linear::look_up(const int32_t* indices, Index count, Index offset, float* out) const {
  for (const Part& part : parts_) {
    const Matrix weight = part.matrix;
    device_->queue().parallel_for(sycl::range<2>(count, weight.k), [=](sycl::id<2> id) {
      const Index row = indices[id[0]] + offset;
      if (row < 0 || row >= weight.n) return;  // the row is in another part
      const int i = static_cast<int>(id[1]);
      const StepReader reader(weight, static_cast<int>(row / kLanes), static_cast<int>(row % kLanes), i / 32);
      out[id[0] * weight.k + i] = reader[i % 32];
    });
    offset -= weight.n;
  }
}

}  // namespace woq::device
