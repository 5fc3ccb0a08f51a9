// One SYCL device with its one in-order queue. Every allocation, copy and wait goes through here, and is counted.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <sycl/sycl.hpp>
#include <vector>

#include "base/numeric.h"

namespace woq::device {

struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Returns the devices that can run woq's kernels, GPUs first.
std::vector<sycl::device> all_devices();

// Returns which of the sub-group sizes 8, 16 and 32 the device supports.
std::vector<int> usable_sub_groups(const sycl::device& device);

struct Counts {
  int64_t allocations = 0, allocated_bytes = 0;  // allocated_bytes counts only the memory in use now
  int64_t copied_bytes = 0;                      // between host and device, either way
  int64_t waits = 0;
};

// An array in the device's memory, which keeps the device open.
template <class T>
using Memory = std::shared_ptr<T>;

class Device : public std::enable_shared_from_this<Device> {
 public:
  // A `sub_group` of 0 chooses the sub-group size automatically.
  Device(const sycl::device& device, int sub_group);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  template <class T>
  Memory<T> allocate(Index count) {
    return std::static_pointer_cast<T>(allocate_bytes(count * static_cast<Index>(sizeof(T))));
  }

  // Allocates, copies and waits. Returns null if `values` is empty.
  template <class T>
  Memory<T> upload(std::span<const T> values) {
    if (values.empty()) return nullptr;
    Memory<T> memory = allocate<T>(std::ssize(values));
    copy(memory.get(), values.data(), std::ssize(values));
    wait();
    return memory;
  }

  // Queues a copy between host and device. The host's memory must stay valid until the next wait.
  template <class T>
  void copy(T* to, const T* from, Index count) {
    if (count > 0) queue_.memcpy(to, from, static_cast<size_t>(count) * sizeof(T));
    counts_.copied_bytes += count * static_cast<Index>(sizeof(T));
  }

  // Copies a short list to the device through a staging buffer, so the caller may change the list at once.
  void send(std::span<const int32_t> values, int32_t* to);

  // Waits for the queue, and throws any error that the device has had since the last wait.
  void wait();

  // Runs `work` as the only caller, and leaves nothing on the queue that reads or writes the caller's memory.
  template <class Work>
  auto exclusively(const Work& work) {
    const std::scoped_lock one_caller(mutex_);
    try {
      return work();
    } catch (...) {
      drain();
      throw;
    }
  }

  sycl::queue& queue() { return queue_; }
  [[nodiscard]] Counts counts() const {
    return {counts_.allocations, allocated_bytes_, counts_.copied_bytes, counts_.waits};
  }
  [[nodiscard]] int sub_group() const { return sub_group_; }
  [[nodiscard]] Index work_group() const { return work_group_; }  // a power of two, from 32 to 256
  // Returns about how many work-items it takes to keep the device busy.
  [[nodiscard]] Index wanted_items() const { return wanted_items_; }

 private:
  std::shared_ptr<void> allocate_bytes(Index bytes);
  void drain() noexcept;

  sycl::queue queue_;
  std::mutex mutex_;
  int sub_group_;
  Index work_group_, wanted_items_, largest_allocation_;
  Counts counts_;
  std::atomic<int64_t> allocated_bytes_ = 0;
  int32_t* staging_;  // pinned host memory
  Index staged_ = 0;
};

// Calls body(std::integral_constant<int, size>).
template <class Body>
void with_sub_group(int size, const Body& body) {
  if (size == 8) return body(std::integral_constant<int, 8>{});
  size == 16 ? body(std::integral_constant<int, 16>{}) : body(std::integral_constant<int, 32>{});
}

}  // namespace woq::device
