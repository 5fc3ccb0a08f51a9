#include "sycl/linear.h"

#include <algorithm>

namespace woq::device {
namespace {

constexpr Index kMostGemvRows = 6;

// One step of one output, for any width.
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

// A work-group takes one panel, and kItemRows rows for each of its slices. It expands a slab of weights into local
// memory, beside the activations that go with it.
template <int SubGroup>
void gemm(Device& device, const Product& job) {
  constexpr int kItemRows = 16;
  constexpr int kDepth = 32;
  const int slices = static_cast<int>(std::min(device.work_group() / kLanes, ceil_div(job.rows, kItemRows)));
  const sycl::range<3> local(1, slices, kLanes);
  const sycl::range<3> global(ceil_div(job.weight.n, kLanes), round_up(ceil_div(job.rows, kItemRows), slices), kLanes);
  device.queue().submit([&](sycl::handler& handler) {
    const sycl::local_accessor<float> slab(kDepth * kLanes, handler);
    const sycl::local_accessor<float> inputs(static_cast<size_t>(slices) * kItemRows * kDepth, handler);
    handler.parallel_for(sycl::nd_range(global, local),
                         [=](sycl::nd_item<3> item) [[sycl::reqd_sub_group_size(SubGroup)]] {
                           const Matrix& weight = job.weight;
                           const int panel = static_cast<int>(item.get_group(0));
                           const int first_row = static_cast<int>(item.get_global_id(1)) * kItemRows;
                           const int slice = static_cast<int>(item.get_local_id(1));
                           const int lane = static_cast<int>(item.get_local_id(2));
                           float* mine = &inputs[static_cast<size_t>(slice) * kItemRows * kDepth];
                           float sums[kItemRows] = {};
                           for (int step = 0; step < weight.steps(); ++step) {
                             const StepReader reader(weight, panel, lane, step);
                             for (int i = slice; i < kDepth; i += slices) slab[i * kLanes + lane] = reader[i];
                             const int input = step * kDepth + lane;
#pragma unroll
                             for (int r = 0; r < kItemRows; ++r) {
                               const Index row = smaller(first_row + r, job.rows - 1);
                               mine[r * kDepth + lane] = input < weight.k ? job.x[row * weight.k + input] : 0;
                             }
                             sycl::group_barrier(item.get_group());
                             for (int i = 0; i < kDepth; ++i) {
                               const float value = slab[i * kLanes + lane];
#pragma unroll
                               for (int r = 0; r < kItemRows; ++r)
                                 sums[r] = sycl::fma(value, mine[r * kDepth + i], sums[r]);
                             }
                             sycl::group_barrier(item.get_group());
                           }
                           const int output = panel * int{kLanes} + lane;
#pragma unroll
                           for (int r = 0; r < kItemRows; ++r) {
                             if (output < weight.n && first_row + r < job.rows)
                               job.write(first_row + r, output, sums[r]);
                           }
                         });
  });
}

// As the CPU kernels round them, so that the scores can be compared. It makes nothing faster.
void round_activations(Device& device, const float* x, Index rows, Index k, Compute compute, float* out) {
  device.queue().parallel_for(sycl::range<2>(rows, ceil_div(k, 32)), [=](sycl::id<2> id) {
    const Index first = static_cast<Index>(id[0]) * k + static_cast<Index>(id[1]) * 32;
    const Index last = smaller(first + 32, static_cast<Index>(id[0] + 1) * k);
    float largest = 0x1p-120F;
    for (Index i = first; i < last; ++i) largest = larger(largest, sycl::fabs(x[i]));
    for (Index i = first; i < last; ++i) {
      out[i] =
          compute == Compute::kBf16 ? from_bf16(to_bf16(x[i])) : sycl::rint(x[i] * (127 / largest)) * (largest / 127);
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
  if (compute_ != Compute::kFp32 && scratch == nullptr) throw std::invalid_argument("rounding was not planned for");
  if (compute_ != Compute::kFp32) round_activations(*device_, x, rows, inputs(), compute_, scratch);
  for (const Part& part : parts_) {
    const bool rounded = compute_ != Compute::kFp32 && part.matrix.bits <= 8;
    const Product job = {part.matrix, rounded ? scratch : x, static_cast<int>(rows), out, outputs_, accumulate};
    if (rows <= kMostGemvRows) {
      gemv(*device_, job);
    } else {
      with_sub_group(device_->sub_group(), [&](auto size) { gemm<size>(*device_, job); });
    }
    out += part.matrix.n;
  }
}

void Linear::look_up(const int32_t* indices, Index count, Index offset, float* out) const {
  for (const Part& part : parts_) {
    const Matrix weight = part.matrix;
    device_->queue().parallel_for(sycl::range<2>(count, weight.k), [=](sycl::id<2> id) {
      const Index row = indices[id[0]] + offset;
      if (row < 0 || row >= weight.n) return;  // it is in another part
      const int i = static_cast<int>(id[1]);
      const StepReader reader(weight, static_cast<int>(row / kLanes), static_cast<int>(row % kLanes), i / 32);
      out[id[0] * weight.k + i] = reader[i % 32];
    });
    offset -= weight.n;
  }
}

}  // namespace woq::device
