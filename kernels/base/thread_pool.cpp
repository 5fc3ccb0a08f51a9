#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>

#include "base/os.h"

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#endif

namespace woq {
namespace {

// How long an idle helper spins before it sleeps: enough for the Python between two tokens, too little to show as load.
constexpr auto kSpinTime = std::chrono::microseconds(500);
constexpr int kSpinsBeforeYield = 256;

// Spins for a few microseconds, then offers the core to others: there may be more threads than cores.
template <class Condition>
bool spin_briefly(const Condition& done) {
  for (int spin = 0; spin < kSpinsBeforeYield; ++spin) {
    if (done()) return true;
#if defined(__x86_64__) || defined(_M_X64)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::~ThreadPool() {
  stopping_ = true;
  for (auto& helper : helpers_) call(*helper);
  for (auto& helper : helpers_) helper->thread.join();
}

void ThreadPool::for_each(int threads, Index count, Task task) {
  const std::scoped_lock one_loop(caller_);
  grow(threads);
  ranges_.deal(count, std::span(speeds_).first(threads));
  task_ = &task;
  threads_ = threads;
  door_.store(kOpen, std::memory_order_release);
  for (int worker = 1; worker < threads; ++worker) call(*helpers_[worker - 1]);

  ranges_.drain(0, task);
  door_.fetch_and(~kOpen, std::memory_order_relaxed);
  while (!spin_briefly([&] { return door_.load(std::memory_order_acquire) == 0; })) {
  }
  task_ = nullptr;
  ranges_.rethrow();
  learn_speeds(threads, count);
}

void ThreadPool::place(std::vector<std::vector<int>> homes) {
  const std::scoped_lock no_loop(caller_);
  homes_ = std::move(homes);
  confine_helpers();
}

void ThreadPool::confine_helpers() {
  for (size_t i = 0; i < helpers_.size() && i < homes_.size(); ++i) os::confine(helpers_[i]->thread, homes_[i]);
}

void ThreadPool::grow(int threads) {
  if (std::ssize(helpers_) + 1 >= threads) return;
  helpers_.reserve(threads);
  speeds_.resize(threads, 1.0F);
  for (int worker = static_cast<int>(helpers_.size()) + 1; worker < threads; ++worker) {
    auto helper = std::make_unique<Helper>();
    helper->thread = std::thread(&ThreadPool::serve, this, std::ref(*helper), worker);
    helpers_.push_back(std::move(helper));
  }
  confine_helpers();
}

// Wakes a helper. `calls` and `asleep` are sequentially consistent, so either it sees the call or we see it asleep.
void ThreadPool::call(Helper& helper) {
  ++helper.calls;
  if (!helper.asleep) return;
  const std::scoped_lock lock(helper.mutex);
  helper.wake.notify_one();
}

void ThreadPool::await_call(Helper& helper, uint32_t answered) {
  const auto called = [&] { return helper.calls != answered; };
  const auto bedtime = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < bedtime) {
    if (spin_briefly(called)) return;
  }
  std::unique_lock lock(helper.mutex);
  helper.asleep = true;
  helper.wake.wait(lock, called);
  helper.asleep = false;
}

void ThreadPool::serve(Helper& helper, int worker) {
  uint32_t answered = 0;
  while (true) {
    await_call(helper, answered);
    answered = helper.calls;
    if (stopping_) return;
    uint32_t door = door_.load(std::memory_order_relaxed);
    while ((door & kOpen) != 0 && !door_.compare_exchange_weak(door, door + 1, std::memory_order_acquire)) {
    }
    if ((door & kOpen) == 0) continue;
    if (worker < threads_) ranges_.drain(worker, *task_);
    door_.fetch_sub(1, std::memory_order_release);
  }
}

// Stealing makes all threads finish together, so the items that each ran measure its speed.
void ThreadPool::learn_speeds(int threads, Index count) {
  constexpr Index kItemsToJudge = 4;  // the fewest items per thread that give a usable measurement
  constexpr float kRate = 0.125F;
  constexpr float kSlowest = 0.05F;
  if (count < kItemsToJudge * threads) return;
  const float fair = static_cast<float>(count) / static_cast<float>(threads);
  for (int worker = 0; worker < threads; ++worker) {
    const float measured = static_cast<float>(ranges_.items_run(worker)) / fair;
    speeds_[worker] = std::max(kSlowest, speeds_[worker] + kRate * (measured - speeds_[worker]));
  }
}

}  // namespace woq
