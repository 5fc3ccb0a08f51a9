#pragma once

#include <atomic>
#include <exception>
#include <span>
#include <vector>

#include "base/function_ref.h"
#include "base/numeric.h"

namespace woq {

using Task = FunctionRef<void(Index item)>;

// The items of one parallel loop. Each worker owns a contiguous range, which keeps its reads sequential, and then
// steals from the ends of the other workers' ranges. Any one worker can therefore finish the whole loop.
class WorkRanges {
 public:
  // Splits [0, count) among shares.size() workers, in proportion to their shares. Not thread-safe.
  void deal(Index count, std::span<const float> shares);

  // Runs items until none is left to claim.
  void drain(int worker, Task task) noexcept;

  // Call these two after every drain has returned. `rethrow` throws the first exception that a task threw, if any.
  [[nodiscard]] Index items_run(int worker) const { return ranges_[worker].items_run; }
  void rethrow();

 private:
  struct alignas(128) Range {
    std::atomic<uint64_t> bounds;  // begin in the low half, end in the high half
    Index items_run = 0;
  };

  static Index claim(Range& range, bool from_front);

  std::vector<Range> ranges_;
  int workers_ = 0;
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

}  // namespace woq
