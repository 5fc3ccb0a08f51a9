// Finds the nearest entry of a codebook under a weighted distance, for 16 rows at once.
//
// Half of an entry has at most 81 values. So the distance to each of those is tabulated first, and an entry's distance
// is then the sum of two rows of that table.
#pragma once

#include "solve/lanes.h"

namespace woq {
namespace {

class CodebookSearch {
 public:
  explicit CodebookSearch(const Codebook& codebook) : codebook_(codebook) {}

  // Replaces kSignedRun places with the levels that are nearest to them. An error at place i costs costs[i] times its
  // square.
  void round(Lanes* places, const float* costs) const {
    Lanes signs[kSignedRun];
    for (Index i = 0; i < kSignedRun; ++i)
      each_lane([&](Index lane) { signs[i][lane] = places[i][lane] < 0 ? -1 : 1; });
    if (codebook_.has_parity) make_even(places, costs, signs);
    for (Index i = 0; i < kSignedRun; ++i) each_lane([&](Index lane) { places[i][lane] *= signs[i][lane]; });
    for (Index first = 0; first < kSignedRun; first += codebook_.length) round_vector(places + first, costs + first);
    for (Index i = 0; i < kSignedRun; ++i) each_lane([&](Index lane) { places[i][lane] *= signs[i][lane]; });
  }

 private:
  // Where the number of minuses is odd, gives the wrong sign to the place that it costs least.
  static void make_even(const Lanes* places, const float* costs, Lanes* signs) {
    Lanes product, least, cheapest = {};
    for (Index i = 0; i < kSignedRun; ++i) {
      each_lane([&](Index lane) {
        const float cost = costs[i] * places[i][lane] * signs[i][lane];
        const bool better = i == 0 || cost < least[lane];
        least[lane] = better ? cost : least[lane];
        cheapest[lane] = better ? static_cast<float>(i) : cheapest[lane];
        product[lane] = i == 0 ? signs[i][lane] : product[lane] * signs[i][lane];
      });
    }
    for (Index i = 0; i < kSignedRun; ++i) {
      each_lane([&](Index lane) { signs[i][lane] *= cheapest[lane] == static_cast<float>(i) ? product[lane] : 1; });
    }
  }

  // Fills in the distance from half a vector to each value that it can take.
  void tabulate(const Lanes* places, const float* costs, Lanes* __restrict distances) const {
    std::memset(distances, 0, sizeof(Lanes));
    for (Index i = 0, filled = 1; i < codebook_.length / 2; ++i, filled *= codebook_.magnitude_count) {
      for (Index digit = codebook_.magnitude_count - 1; digit >= 0; --digit) {
        const float magnitude = codebook_.magnitudes[digit];
        Lanes own;
        each_lane(
            [&](Index lane) { own[lane] = costs[i] * (places[i][lane] - magnitude) * (places[i][lane] - magnitude); });
        for (Index rest = 0; rest < filled; ++rest) {
          Lanes sums;
          each_lane([&](Index lane) { sums[lane] = distances[rest][lane] + own[lane]; });
          std::memcpy(distances[digit * filled + rest], sums, sizeof sums);
        }
      }
    }
  }

  void round_vector(Lanes* places, const float* costs) const {
    const Index length = codebook_.length;
    alignas(64) Lanes front[kMostHalves], back[kMostHalves];
    tabulate(places, costs, front);
    tabulate(places + length / 2, costs + length / 2, back);
    // Floats that are not negative are ordered as their bits are. An entry's number replaces its distance's low bits.
    constexpr uint32_t kNumberBits = 1023;
    alignas(64) uint32_t best[kPanel];
    each_lane([&](Index lane) { best[lane] = UINT32_MAX; });
    for (Index first = 0; first < codebook_.entries; first += kEntriesAtOnce) {
      const float *fronts[kEntriesAtOnce], *backs[kEntriesAtOnce];
      WOQ_UNROLL for (Index i = 0; i < kEntriesAtOnce; ++i) {
        fronts[i] = front[codebook_.halves[2 * (first + i)]];
        backs[i] = back[codebook_.halves[2 * (first + i) + 1]];
      }
      each_lane([&](Index lane) {
        uint32_t least = UINT32_MAX;
        WOQ_UNROLL for (uint32_t i = 0; i < kEntriesAtOnce; ++i) {
          const float distance = fronts[i][lane] + backs[i][lane];
          least = smaller(least, (bits_of(distance) & ~kNumberBits) | i);
        }
        best[lane] = smaller(best[lane], least | static_cast<uint32_t>(first));
      });
    }
    for (Index lane = 0; lane < kPanel; ++lane) {
      const float* vector = codebook_.vectors + (best[lane] & kNumberBits) * length;
      for (Index i = 0; i < length; ++i) places[i][lane] = vector[i];
    }
  }

  const Codebook& codebook_;
};

}  // namespace
}  // namespace woq
