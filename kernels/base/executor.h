#pragma once

#include "base/work_ranges.h"

namespace woq {

constexpr int kMaxThreads = 1024;

// Where parallel loops run. No result may depend on it.
struct Executor {
  int threads = 1;

  // Under torch, a second spinning pool would starve both. So borrow the OpenMP runtime that the process has
  // already loaded, if it has one. We never link one ourselves.
  bool borrow_openmp = false;

  // Calls task(0) to task(count - 1), once each, in any order.
  void for_each(Index count, Task task) const;
};

// Whether `borrow_openmp` has an effect in this process.
bool openmp_available();

}  // namespace woq
