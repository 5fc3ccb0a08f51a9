#include "base/thread_team.h"

#include <algorithm>

#include "base/os.h"
#include "base/thread_pool.h"

namespace woq {
namespace {

using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
using OpenMpThreadNumber = int (*)();

// The pool is never destroyed: at exit a helper may still be running, and after a fork no helper exists.
std::atomic<ThreadPool*> shared_pool{nullptr};
std::atomic<int> forks{0};

const bool fork_handler_installed = [] {  // NOLINT(bugprone-throwing-static-initialization)
  os::on_fork_in_child([] {
    shared_pool = nullptr;
    ++forks;
  });
  return true;
}();

ThreadPool& pool() {
  ThreadPool* current = shared_pool;
  if (current != nullptr) return *current;
  auto fresh = std::make_unique<ThreadPool>();
  return shared_pool.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

// Returns null until an OpenMP runtime is loaded. It looks again each time, since torch may be imported after woq.
template <class Function>
Function openmp_function(const char* name) {
  static std::atomic<Function> found{nullptr};
  if (found == nullptr) found = reinterpret_cast<Function>(os::find_loaded_symbol(name));
  return found;
}

OpenMpParallel openmp_parallel() { return openmp_function<OpenMpParallel>("GOMP_parallel"); }
OpenMpThreadNumber openmp_thread_number() { return openmp_function<OpenMpThreadNumber>("omp_get_thread_num"); }

// OpenMP may start fewer threads than we ask for. They then steal the ranges of the missing threads.
void for_each_on_openmp(int threads, Index count, Task task) {
  thread_local WorkRanges ranges;
  thread_local std::vector<float> equal_shares;
  equal_shares.assign(threads, 1.0F);
  ranges.deal(count, equal_shares);
  struct Loop {
    WorkRanges* ranges;
    Task task;
  } loop{&ranges, task};
  const auto body = [](void* data) {
    const auto* shared = static_cast<Loop*>(data);
    shared->ranges->drain(openmp_thread_number()(), shared->task);
  };
  openmp_parallel()(body, &loop, threads, 0);
  ranges.rethrow();
}

}  // namespace

int fork_count() { return forks; }

// GNU OpenMP hangs in a forked child.
bool openmp_available() { return forks == 0 && openmp_parallel() != nullptr && openmp_thread_number() != nullptr; }

void place_helpers(std::vector<std::vector<int>> homes) { pool().place(std::move(homes)); }

void ThreadTeam::for_each(Index count, Task task) const {
  if (threads_ <= 1 || count <= 1) {
    for (Index item = 0; item < count; ++item) task(item);
  } else if (borrow_openmp_ && openmp_available()) {
    for_each_on_openmp(threads_, count, task);
  } else {
    pool().for_each(static_cast<int>(std::min<Index>(threads_, count)), count, task);
  }
}

}  // namespace woq
