#pragma once

#include "base/work_ranges.h"

namespace woq {

constexpr int kMaxThreads = 1024;

// Runs parallel loops, by default on the process's one ThreadPool. No result may depend on the number of threads.
class ThreadTeam {
 public:
  // Beside torch's thread pool, a second spinning pool would starve both. So `borrow_openmp` uses the OpenMP runtime
  // that the process has already loaded, if there is one. woq never links OpenMP itself.
  explicit ThreadTeam(int threads, bool borrow_openmp = false) : threads_(threads), borrow_openmp_(borrow_openmp) {}
  virtual ~ThreadTeam() = default;

  [[nodiscard]] int threads() const { return threads_; }

  // Calls task(0) to task(count - 1), once each, in any order.
  virtual void for_each(Index count, Task task) const;

 private:
  int threads_;
  bool borrow_openmp_;
};

// Counts forks, so that a child process can reset a lock that a thread of its parent held and will never release.
int fork_count();

// See ThreadPool::place.
void place_helpers(std::vector<std::vector<int>> homes);

// Whether `borrow_openmp` has an effect in this process.
bool openmp_available();

}  // namespace woq
