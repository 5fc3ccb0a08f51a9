#pragma once

#include "base/numeric.h"

namespace woq {

class ThreadTeam;

enum class Grid : uint8_t { kAsym, kSymFull, kSymRestricted };

// The highest status of any row is reported, so that the result does not depend on which thread came first.
enum class RoundStatus : uint8_t { kOk, kScaleTooLarge, kWeightNotFinite };

struct RoundJob {
  const std::byte* weights;  // [n, k]
  FloatType weight_type;
  Index n, k;
  int bits;
  Index group_size;
  Grid grid;
  FloatType scale_type;
  std::byte* packed;  // [n, packed_row_bytes]
  void* scales;       // [n, groups]
  uint8_t* zeros;     // [n, groups], for kAsym only
};

// Rounds one row. `floats` and `codes` are scratch, each with room for k rounded up to 32.
using RoundRow = RoundStatus (*)(const RoundJob& job, Index row, float* floats, uint8_t* codes);

RoundStatus round_to_nearest(const RoundJob& job, RoundRow round_row, const ThreadTeam& team);

}  // namespace woq
