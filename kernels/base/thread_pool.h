#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/work_ranges.h"

namespace woq {

// Runs parallel loops on the calling thread and on helpers that it starts as they are needed.
//
// A loop waits for its items, never for its helpers: a helper that wakes late finds the loop closed. Each thread's
// range is proportional to the share of recent loops that it completed, so a slow core starts with fewer items.
//
// The pool does not pin a thread to one core, since two processes would pick the same cores. Loops do not nest, and the
// loops of different callers run one after the other.
class ThreadPool {
 public:
  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  void for_each(int threads, Index count, Task task);

  // Confines helper i to the CPUs homes[i], which are of one kind on one NUMA node, so that its speed stays steady.
  void place(std::vector<std::vector<int>> homes);

 private:
  struct alignas(128) Helper {
    std::atomic<uint32_t> calls{0};
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable wake;
    std::thread thread;
  };

  void grow(int threads);
  void confine_helpers();
  static void call(Helper& helper);
  static void await_call(Helper& helper, uint32_t answered);
  void serve(Helper& helper, int worker);
  void learn_speeds(int threads, Index count);

  static constexpr uint32_t kOpen = 1U << 31;

  std::mutex caller_;
  std::vector<std::unique_ptr<Helper>> helpers_;
  std::vector<float> speeds_{1.0F};  // each thread's speed relative to the mean, the caller's first
  std::vector<std::vector<int>> homes_;
  WorkRanges ranges_;
  const Task* task_ = nullptr;
  int threads_ = 0;
  alignas(128) std::atomic<uint32_t> door_{0};  // kOpen, plus the number of helpers inside the loop
  std::atomic<bool> stopping_{false};
};

}  // namespace woq
