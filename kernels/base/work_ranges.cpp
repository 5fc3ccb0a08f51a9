#include "base/work_ranges.h"

#include <cmath>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace woq {

void WorkRanges::deal(Index count, std::span<const float> shares) {
  if (count > Index{INT32_MAX}) throw std::length_error("a parallel loop takes at most 2^31 - 1 items");
  if (ranges_.size() < shares.size()) ranges_ = std::vector<Range>(shares.size());
  workers_ = static_cast<int>(shares.size());
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  double so_far = 0;
  uint64_t begin = 0;
  for (int worker = 0; worker < workers_; ++worker) {
    so_far += shares[worker];
    const auto end = static_cast<uint64_t>(std::llround(static_cast<double>(count) * (so_far / total)));
    ranges_[worker].bounds.store(begin | end << 32, std::memory_order_relaxed);
    ranges_[worker].items_run = 0;
    begin = end;
  }
}

Index WorkRanges::claim(Range& range, bool from_front) {
  uint64_t bounds = range.bounds.load(std::memory_order_relaxed);
  while (true) {
    const uint64_t begin = bounds & 0xffffffffU;
    const uint64_t end = bounds >> 32;
    if (begin == end) return -1;
    const uint64_t rest = from_front ? bounds + 1 : bounds - (uint64_t{1} << 32);
    if (range.bounds.compare_exchange_weak(bounds, rest, std::memory_order_relaxed)) {
      return static_cast<Index>(from_front ? begin : end - 1);
    }
  }
}

void WorkRanges::drain(int worker, Task task) noexcept {
  Index run = 0;
  try {
    for (int offset = 0; offset < workers_; ++offset) {
      Range& range = ranges_[(worker + offset) % workers_];
      for (Index item = claim(range, offset == 0); item >= 0; item = claim(range, offset == 0), ++run) task(item);
    }
  } catch (...) {
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
  ranges_[worker].items_run += run;
}

void WorkRanges::rethrow() {
  if (!failed_.load(std::memory_order_relaxed)) return;
  failed_ = false;
  std::rethrow_exception(std::exchange(failure_, nullptr));
}

}  // namespace woq
