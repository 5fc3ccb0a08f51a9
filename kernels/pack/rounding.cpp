#include "pack/rounding.h"

#include <atomic>

#include "base/buffer.h"
#include "base/thread_team.h"

namespace woq {

RoundStatus round_to_nearest(const RoundJob& job, RoundRow round_row, const ThreadTeam& team) {
  constexpr Index kRowsPerItem = 16;
  std::atomic<RoundStatus> worst{RoundStatus::kOk};
  team.for_each(ceil_div(job.n, kRowsPerItem), [&](Index item) {
    thread_local Buffer floats;
    thread_local Buffer codes;
    const Index padded = round_up(job.k, 32);
    for (Index row = item * kRowsPerItem; row < smaller(job.n, (item + 1) * kRowsPerItem); ++row) {
      const RoundStatus status = round_row(job, row, floats.reserve<float>(padded), codes.reserve<uint8_t>(padded));
      RoundStatus seen = worst;
      while (seen < status && !worst.compare_exchange_weak(seen, status)) {
      }
    }
  });
  return worst;
}

}  // namespace woq
