#include "sycl/device.h"

#include <algorithm>
#include <bit>
#include <string>

namespace woq::device {
namespace {

constexpr Index kStagingValues = 1 << 14;

void rethrow_first(const sycl::exception_list& errors) {
  for (const std::exception_ptr& error : errors) {
    try {
      std::rethrow_exception(error);
    } catch (const std::exception& cause) {
      throw DeviceError(cause.what());
    }
  }
}

// The default is 16, which other projects' kernels use on Intel's GPUs. No size has been timed on such a GPU.
int choose_sub_group(const sycl::device& device, int wanted) {
  const std::vector<int> sizes = usable_sub_groups(device);
  const auto has = [&](int size) { return std::ranges::count(sizes, size) > 0; };
  if (wanted != 0 ? !has(wanted) : sizes.empty()) throw DeviceError("it has no sub-groups of that size");
  if (wanted != 0) return wanted;
  return has(16) ? 16 : sizes.back();
}

}  // namespace

std::vector<sycl::device> all_devices() {
  std::vector<sycl::device> devices = sycl::device::get_devices();
  std::erase_if(devices, [](const sycl::device& device) {
    return !device.has(sycl::aspect::usm_device_allocations) || !device.has(sycl::aspect::usm_host_allocations) ||
           usable_sub_groups(device).empty() || device.get_info<sycl::info::device::max_work_group_size>() < 32;
  });
  std::ranges::stable_partition(devices, &sycl::device::is_gpu);
  return devices;
}

std::vector<int> usable_sub_groups(const sycl::device& device) {
  const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
  std::vector<int> usable = {8, 16, 32};
  std::erase_if(usable, [&](int size) { return std::ranges::count(sizes, static_cast<size_t>(size)) == 0; });
  return usable;
}

Device::Device(const sycl::device& device, int sub_group)
    : queue_(device, rethrow_first, sycl::property::queue::in_order()),
      sub_group_(choose_sub_group(device, sub_group)),
      work_group_(static_cast<Index>(
          std::bit_floor(std::min<size_t>(256, device.get_info<sycl::info::device::max_work_group_size>())))),
      // A GPU's compute unit hides latency with about eight sub-groups. A CPU's is a thread, and needs one.
      wanted_items_(Index{device.get_info<sycl::info::device::max_compute_units>()} * sub_group_ *
                    (device.is_cpu() ? 1 : 8)),
      largest_allocation_(static_cast<Index>(device.get_info<sycl::info::device::max_mem_alloc_size>())),
      staging_(sycl::malloc_host<int32_t>(kStagingValues, queue_)) {
  if (staging_ == nullptr) throw DeviceError("there is no pinned memory for it");
}

Device::~Device() {
  drain();
  sycl::free(staging_, queue_);
}

std::shared_ptr<void> Device::allocate_bytes(Index bytes) {
  void* data =
      bytes <= largest_allocation_ ? sycl::aligned_alloc_device(64, static_cast<size_t>(bytes), queue_) : nullptr;
  if (data == nullptr) throw DeviceError("it can't allocate " + std::to_string(bytes) + " bytes");
  ++counts_.allocations;
  allocated_bytes_ += bytes;
  return {data, [self = shared_from_this(), bytes](void* old) {
            // This doesn't take the mutex, whose holder may be waiting for the GIL, which this thread may hold.
            self->drain();
            sycl::free(old, self->queue_);
            self->allocated_bytes_ -= bytes;
          }};
}

void Device::send(std::span<const int32_t> values, int32_t* to) {
  if (staged_ + std::ssize(values) > kStagingValues) wait();
  std::ranges::copy(values, staging_ + staged_);
  copy(to, staging_ + staged_, std::ssize(values));
  staged_ += std::ssize(values);
}

void Device::wait() {
  ++counts_.waits;
  staged_ = 0;
  queue_.wait_and_throw();
}

void Device::drain() noexcept {
  try {
    queue_.wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next wait reports it
  }
}

}  // namespace woq::device
