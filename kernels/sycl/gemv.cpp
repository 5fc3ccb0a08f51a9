#include <algorithm>

#include "sycl/unpack.h"

namespace woq::device {
namespace {

template <int Bits, FloatType Type, bool Whole>
inline float step_sum(const uint32_t* from, int zero, const float* x, int count) {
  uint32_t words[Bits];
#pragma unroll
  for (int word = 0; word < Bits; ++word) words[word] = from[word * kLanes];
  float sums[4] = {};  // four separate sums, so that the additions don't wait for each other
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (Whole || i < count) sums[i % 4] = sycl::fma(unpacked<Bits, Type>(words, i, zero), x[i], sums[i % 4]);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Returns one output's sum over the steps from `first` to `last`.
template <int Bits, FloatType Type>
inline float partial_sum(const Matrix& weight, int panel, int lane, const float* x, int first, int last) {
  const uint32_t* words = weight.step_words(panel * int{kLanes}, 0) + lane;
  float total = 0;
  for (int step = first; step < last;) {
    const int group = step / weight.group_steps;
    const Index grid = weight.grid_index(panel * int{kLanes}, group) + lane;
    const int zero = Bits <= 8 ? weight.zero(grid) : 0;
    const int end = smaller(last, (group + 1) * weight.group_steps);
    float sum = 0;
    for (; step < smaller(end, weight.k / 32); ++step) {
      sum += step_sum<Bits, Type, true>(words + Index{step} * Bits * kLanes, zero, x + Index{step} * 32, 32);
    }
    if (step < end) {
      sum +=
          step_sum<Bits, Type, false>(words + Index{step} * Bits * kLanes, zero, x + Index{step} * 32, weight.k % 32);
      ++step;
    }
    total = sycl::fma(sum, Bits <= 8 ? weight.scale(grid) : 1.0F, total);
  }
  return total;
}

// A work-group computes one panel of one row. If there are too few panels to fill the device, it cuts K into slices.
template <int Bits, FloatType Type, int SubGroup>
void launch(Device& device, const Product& job) {
  const Index panels = ceil_div(job.weight.n, kLanes);
  const Index most = std::min(device.work_group() / kLanes, ceil_div(job.weight.steps(), 2));
  const int slices = static_cast<int>(std::clamp(device.wanted_items() / (panels * kLanes), Index{1}, most));
  const int slice_steps = static_cast<int>(ceil_div(job.weight.steps(), slices));
  const sycl::range<3> local(1, slices, kLanes);
  const sycl::range<3> global(panels, size_t{local[1]} * job.rows, kLanes);
  device.queue().submit([&](sycl::handler& handler) {
    const sycl::local_accessor<float> shared(slices * kLanes, handler);
    handler.parallel_for(sycl::nd_range(global, local),
                         [=](sycl::nd_item<3> item) [[sycl::reqd_sub_group_size(SubGroup)]] {
                           const int panel = static_cast<int>(item.get_group(0));
                           const int row = static_cast<int>(item.get_group(1));
                           const int slice = static_cast<int>(item.get_local_id(1));
                           const int lane = static_cast<int>(item.get_local_id(2));
                           const int first = slice * slice_steps;
                           shared[slice * kLanes + lane] =
                               partial_sum<Bits, Type>(job.weight, panel, lane, job.x + Index{row} * job.weight.k,
                                                       first, smaller(first + slice_steps, job.weight.steps()));
                           sycl::group_barrier(item.get_group());
                           const int output = panel * int{kLanes} + lane;
                           if (slice > 0 || output >= job.weight.n) return;
                           float sum = 0;
                           for (int other = 0; other < slices; ++other) sum += shared[other * kLanes + lane];
                           job.write(row, output, sum);
                         });
  });
}

}  // namespace

void gemv(Device& device, const Product& job) {
  with_sub_group(device.sub_group(), [&](auto size) {
    with_format(job.weight, [&]<int Bits, FloatType Type>() { launch<Bits, Type, size>(device, job); });
  });
}

}  // namespace woq::device
