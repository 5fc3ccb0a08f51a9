#include <algorithm>
#include <stdexcept>
#include <thread>
#include <vector>

#include "base/thread_pool.h"
#include "base/thread_team.h"
#include "check.h"

namespace woq {
namespace {

// Plain ints on purpose: ThreadSanitizer then checks that a loop's writes are visible when it returns.
void check_each_item_runs_once(int threads, Index count) {
  std::vector<int> runs(count);
  ThreadTeam{threads}.for_each(count, [&](Index item) { ++runs[item]; });
  CHECK(std::ranges::count(runs, 1) == count, "%d threads, %td items", threads, count);
}

void check_changing_thread_counts() {
  for (int round = 0; round < 1500; ++round) check_each_item_runs_once(1 + round * 7 % 9, round % 70);
  check_each_item_runs_once(64, 1000);
}

void check_several_callers() {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([caller] {
      for (int round = 0; round < 200; ++round) check_each_item_runs_once(2 + caller, 50);
    });
  }
}

void check_exceptions_reach_the_caller() {
  bool caught = false;
  try {
    ThreadTeam{4}.for_each(100, [](Index item) {
      if (item % 30 == 29) throw std::runtime_error("item");
    });
  } catch (const std::runtime_error&) {
    caught = true;
  }
  CHECK(caught, "the exception was lost");
  check_each_item_runs_once(4, 100);
}

void check_one_worker_finishes_all_ranges() {
  WorkRanges ranges;
  const float shares[] = {1, 3, 0.5F};
  ranges.deal(9, shares);
  std::vector<Index> order;
  ranges.drain(1, [&](Index item) { order.push_back(item); });
  CHECK((order == std::vector<Index>{2, 3, 4, 5, 6, 7, 8, 1, 0}), "its own range first, then the others' tails");
}

// Each item waits for the other, so this returns only if a sleeping helper is woken.
void check_sleeping_helpers_wake() {
  ThreadPool pool;
  for (int round = 0; round < 20; ++round) {
    std::atomic<int> arrived = 0;
    pool.for_each(2, 2, [&](Index) {
      ++arrived;
      while (arrived < 2) std::this_thread::yield();
    });
    std::this_thread::sleep_for(std::chrono::microseconds(100 * round));
  }
}

}  // namespace
}  // namespace woq

int main() {
  woq::check_changing_thread_counts();
  woq::check_several_callers();
  woq::check_exceptions_reach_the_caller();
  woq::check_one_worker_finishes_all_ranges();
  woq::check_sleeping_helpers_wake();
}
