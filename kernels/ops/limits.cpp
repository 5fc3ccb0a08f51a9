#include "ops/limits.h"

#include <algorithm>
#include <chrono>
#include <tuple>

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
  constexpr int kSustainedPasses = 48;  // On a shared machine, the best of some short bursts is far above what lasts.
  const Index items = bytes / 8 / kItemWords;
  Buffer buffer;
  auto* words = buffer.reserve<uint64_t>(items * kItemWords + kFarthest);
  team.for_each(items, [&](Index item) {
    for (Index i = item * kItemWords; i < (item + 1) * kItemWords; ++i) words[i] = (i + 1) * 0x9e3779b97f4a7c15U;
  });
  std::atomic<uint64_t> sink = 0;
  const auto rate = [&](Index streams, Index ahead, int passes) {
    return best_rate(1, [&] {
      for (int pass = 0; pass < passes; ++pass) {
        team.for_each(items,
                      [&](Index item) { sink += read_lines(words + item * kItemWords, kItemWords, streams, ahead); });
      }
      return static_cast<double>(passes * items * kItemWords * 8);
    });
  };
  std::tuple<double, Index, Index> best = {};
  for (const Index streams : {1, 2, 4}) {
    for (const Index ahead : {kFarthest / 4, kFarthest})
      best = std::max(best, {rate(streams, ahead, 3), streams, ahead});
  }
  return rate(std::get<1>(best), std::get<2>(best), kSustainedPasses);
}

}  // namespace woq
