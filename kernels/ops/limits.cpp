#include "ops/limits.h"

#include <algorithm>
#include <chrono>

#include "base/buffer.h"

namespace woq {
namespace {

template <class Work>
double best_rate(int tries, const Work& work) {
  double best = 0;
  for (int attempt = 0; attempt < tries; ++attempt) {
    const auto started = std::chrono::steady_clock::now();
    const double amount = work();
    best = std::max(best, amount / std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  return best;
}

// Reads one word of every cache line, in `streams` interleaved sequential streams.
uint64_t read_lines(const uint64_t* words, Index count, Index streams, Index ahead) {
  uint64_t sum = 0;
  const Index length = count / streams;
  for (Index i = 0; i < length; i += 8) {
    for (Index stream = 0; stream < streams; ++stream) {
      WOQ_PREFETCH(words + stream * length + i + ahead);
      sum += words[stream * length + i];
    }
  }
  return sum;
}

}  // namespace

double arithmetic_limit(const GemmKernel& kernel, const ThreadTeam& team) {
  if (kernel.peak == nullptr) return 0;
  return best_rate(12, [&] {
    std::atomic<int64_t> operations = 0;
    team.for_each(Index{64} * team.threads(), [&](Index) {
      alignas(64) std::byte data[4096] = {};
      operations += kernel.peak(10000, data);
    });
    return static_cast<double>(operations);
  });
}

double bandwidth_limit(Index bytes, const ThreadTeam& team) {
  constexpr Index kItemWords = Index{1} << 17;
  constexpr Index kFarthest = 512;
  const Index items = bytes / 8 / kItemWords;
  Buffer buffer;
  auto* words = buffer.reserve<uint64_t>(items * kItemWords + kFarthest);
  team.for_each(items, [&](Index item) {
    for (Index i = item * kItemWords; i < (item + 1) * kItemWords; ++i) words[i] = (i + 1) * 0x9e3779b97f4a7c15U;
  });
  double best = 0;
  std::atomic<uint64_t> sink = 0;
  for (const Index streams : {1, 2, 4}) {
    for (const Index ahead : {kFarthest / 4, kFarthest}) {
      best = std::max(best, best_rate(3, [&] {
                        team.for_each(items, [&](Index item) {
                          sink += read_lines(words + item * kItemWords, kItemWords, streams, ahead);
                        });
                        return static_cast<double>(items * kItemWords * 8);
                      }));
    }
  }
  return best;
}

}  // namespace woq
