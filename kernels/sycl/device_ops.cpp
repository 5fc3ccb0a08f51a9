#include "sycl/device_ops.h"

#include <algorithm>

#include "decoder/decoder.h"

namespace woq::device {
namespace {

float activated(Activation kind, float x) {
  const auto gate = [x](float argument) { return x / (1 + sycl::exp(smaller(-argument, 88.0F))); };
  switch (kind) {
    case Activation::kSilu:
      return gate(x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return gate(x * (1.59576912F + 0.0713548163F * x * x));
    case Activation::kGelu:
      return 0.5F * x * (1 + sycl::erf(x * 0.70710678F));
    default:
      return larger(x, 0.0F);
  }
}

// Returns a range with one work-group for each row, and no more work-items than the row's width can use.
sycl::nd_range<1> by_rows(const Device& device, Index rows, Index width) {
  const Index items = std::min(device.work_group(), round_up(ceil_div(width, 16), kLanes));
  return {sycl::range<1>(rows * items), sycl::range<1>(items)};
}

}  // namespace

DeviceOps::DeviceOps(std::shared_ptr<Device> device, std::span<const Rope> ropes, Index widest_input)
    : device_(std::move(device)),
      indices_(device_->allocate<int32_t>(kChunkRows)),
      positions_(device_->allocate<int32_t>(kChunkRows)),
      first_slots_(device_->allocate<int32_t>(kChunkRows)) {
  for (const Rope& rope : ropes) {
    std::vector<float> both = rope.frequencies;
    const auto& second = rope.long_frequencies.empty() ? rope.frequencies : rope.long_frequencies;
    both.insert(both.end(), second.begin(), second.end());
    rotations_.push_back(
        {device_->upload(std::span<const float>(both)), std::ssize(second), workspace(kChunkRows * std::ssize(both))});
  }
  scratch_ = workspace(scratch_floats(kChunkRows, widest_input));
  slots_on_host_.reserve(kChunkRows);
}

void DeviceOps::read(const float* from, Index count, float* to) const {
  if (!keep_outputs) return device_->copy(to, from, count);
  if (count > 0) device_->queue().copy(from, to, count);
}

void DeviceOps::look_up(const Linear& table, std::span<const int32_t> indices, Index offset, float* out) const {
  device_->send(indices, indices_.get());
  table.look_up(indices_.get(), std::ssize(indices), offset, out);
}

void DeviceOps::add(const float* x, float gain, Index count, float* to) const {
  if (count > 0) device_->queue().parallel_for(sycl::range<1>(count), [=](sycl::id<1> i) { to[i] += x[i] * gain; });
}

void DeviceOps::scale(float gain, Index count, float* x) const {
  if (count > 0) device_->queue().parallel_for(sycl::range<1>(count), [=](sycl::id<1> i) { x[i] *= gain; });
}

void DeviceOps::cap(float cap, Index count, float* x) const {
  if (count == 0) return;
  device_->queue().parallel_for(sycl::range<1>(count), [=](sycl::id<1> i) { x[i] = cap * sycl::tanh(x[i] / cap); });
}

void DeviceOps::norm(const Norm& norm, const float* x, Index rows, float* out) const {
  normalize(norm, {x, norm.width()}, rows, out);
}

void DeviceOps::normalize(const Norm& norm, Rows input, Index rows, float* out) const {
  const float* x = input.data;
  if (rows == 0) return;
  const Normalization view = norm.view();
  const int width = static_cast<int>(norm.width());
  with_sub_group(device_->sub_group(), [&](auto size) {
    constexpr int kSubGroup = size;
    device_->queue().parallel_for(
        by_rows(*device_, rows, width), [=](sycl::nd_item<1> item) [[sycl::reqd_sub_group_size(kSubGroup)]] {
          const size_t start = item.get_group(0) * input.stride;
          const int first = static_cast<int>(item.get_local_id(0));
          const int stride = static_cast<int>(item.get_local_range(0));
          const auto sum = [&](float part) { return sycl::reduce_over_group(item.get_group(), part, sycl::plus<>()); };
          const RowScaling scaling(view, x + start, width, first, stride, sum);
          for (int i = first; i < width; i += stride) out[start + i] = scaling.apply(view, x[start + i], i);
        });
  });
}

void DeviceOps::linear(const Linear& linear, const float* x, Index rows, float* out, bool accumulate) const {
  linear.apply(x, rows, out, accumulate, scratch_);
}

void DeviceOps::activate(Activation kind, Rows x, Rows gated, Index rows, Index width, float* out) const {
  if (rows == 0) return;
  device_->queue().parallel_for(sycl::range<2>(rows, width), [=](sycl::id<2> id) {
    const auto row = static_cast<Index>(id[0]);
    out[row * width + id[1]] = activated(kind, x.row(row)[id[1]]) * (gated.data == nullptr ? 1 : gated.row(row)[id[1]]);
  });
}

void DeviceOps::keep_rows(std::span<const int32_t> rows, Index width, float* x) const {
  const Index count = std::ssize(rows);
  if (count == 0 || rows.back() == count - 1) return;  // the rows are already in place
  const int32_t* wanted = indices_.get();
  device_->send(rows, indices_.get());
  device_->queue().parallel_for(sycl::range<1>(width), [=](sycl::id<1> column) {
    for (Index to = 0; to < count; ++to) x[to * width + column[0]] = x[wanted[to] * width + column[0]];
  });
}

void DeviceOps::set_rotations(std::span<const Rope> ropes, std::span<const int32_t> positions,
                              std::span<const int32_t> are_long) {
  device_->send(positions, positions_.get());
  if (ropes.empty()) return;
  device_->send(are_long, indices_.get());
  const int32_t* position = positions_.get();
  const int32_t* is_long = indices_.get();
  for (size_t table = 0; table < ropes.size(); ++table) {
    const size_t half = rotations_[table].half;
    const float* frequency = rotations_[table].frequencies.get();
    const float gain = ropes[table].gain;
    float* out = rotations_[table].values;
    device_->queue().parallel_for(sycl::range<2>(positions.size(), half), [=](sycl::id<2> id) {
      const float angle = static_cast<float>(position[id[0]]) * frequency[is_long[id[0]] * half + id[1]];
      out[2 * id[0] * half + id[1]] = gain * sycl::cos(angle);
      out[(2 * id[0] + 1) * half + id[1]] = gain * sycl::sin(angle);
    });
  }
}

void DeviceOps::summarize(const float* logits, Index rows, Index vocabulary, int32_t* best, float* log_totals) const {
  const int count = static_cast<int>(vocabulary);
  with_sub_group(device_->sub_group(), [&](auto size) {
    constexpr int kSubGroup = size;
    device_->queue().parallel_for(by_rows(*device_, rows, count),
                                  [=](sycl::nd_item<1> item) [[sycl::reqd_sub_group_size(kSubGroup)]] {
                                    const auto group = item.get_group();
                                    const float* row = logits + item.get_group(0) * count;
                                    const int first = static_cast<int>(item.get_local_id(0));
                                    const int stride = static_cast<int>(item.get_local_range(0));
                                    float peak = -std::numeric_limits<float>::infinity();
                                    for (int i = first; i < count; i += stride) peak = larger(peak, row[i]);
                                    peak = sycl::reduce_over_group(group, peak, sycl::maximum<>());
                                    float total = 0;
                                    int place = count;
                                    for (int i = first; i < count; i += stride) {
                                      total += sycl::exp(row[i] - peak);
                                      place = row[i] == peak ? smaller(place, i) : place;
                                    }
                                    total = sycl::reduce_over_group(group, total, sycl::plus<>());
                                    place = sycl::reduce_over_group(group, place, sycl::minimum<>());
                                    if (first > 0) return;
                                    best[item.get_group(0)] = sycl::isfinite(total) ? place : -1;
                                    log_totals[item.get_group(0)] = peak + sycl::log(total);
                                  });
  });
}

void DeviceOps::pick(const float* logits, Index rows, Index vocabulary, const int32_t* tokens,
                     float* log_totals) const {
  device_->queue().parallel_for(sycl::range<1>(rows), [=](sycl::id<1> row) {
    log_totals[row] = logits[row[0] * vocabulary + tokens[row]] - log_totals[row];
  });
}

}  // namespace woq::device
