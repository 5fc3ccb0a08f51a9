#pragma once

#include "base/work_ranges.h"

namespace woq {

constexpr int kMaxThreads = 1024;

// Where parallel loops run: by default, on the process's one ThreadPool. No result may depend on it.
class ThreadTeam {
 public:
  // Under torch, a second spinning pool would starve both. `borrow_openmp` takes the OpenMP runtime that the
  // process has already loaded, if it has one. We never link one ourselves.
  explicit ThreadTeam(int threads, bool borrow_openmp = false) : threads_(threads), borrow_openmp_(borrow_openmp) {}
  virtual ~ThreadTeam() = default;

  [[nodiscard]] int threads() const { return threads_; }

  // Calls task(0) to task(count - 1), once each, in any order.
  virtual void for_each(Index count, Task task) const;

 private:
  int threads_;
  bool borrow_openmp_;
};

// Changes in the child of a fork, where a lock that another thread held will never be released.
int fork_count();

// See ThreadPool::place.
void place_helpers(std::vector<std::vector<int>> homes);

// Whether `borrow_openmp` has an effect in this process.
bool openmp_available();

}  // namespace woq
