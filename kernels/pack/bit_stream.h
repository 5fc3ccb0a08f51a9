// The checkpoint's bit stream: code k of a row starts at bit k * Bits, least significant bit first.
// Eight codes take exactly Bits bytes, so both directions work on one 64-bit word at a time.
#pragma once

#include <bit>

#include "pack/layout.h"

static_assert(std::endian::native == std::endian::little, "woq reads and writes little-endian words");

namespace woq {

static constexpr Index packed_row_bytes(Index k, int bits) { return ceil_div(k * bits, 32) * 4; }

// Returns a mask with `width` one-bits at the bottom of every `lane`-bit lane.
static constexpr uint64_t lane_mask(int lane, int width) {
  uint64_t mask = 0;
  for (int at = 0; at < 64; at += lane) mask |= ((uint64_t{1} << width) - 1) << at;
  return mask;
}

// Packs eight codes, one in each byte, into the low 8 * Bits bits.
template <int Bits>
static inline uint64_t squeeze_codes(uint64_t codes) {
  if constexpr (Bits == 8) {
    return codes;
  } else {
    constexpr uint64_t kPairs = lane_mask(16, 2 * Bits);
    constexpr uint64_t kFours = lane_mask(32, 4 * Bits);
    constexpr uint64_t kBytes = lane_mask(16, 8);
    constexpr uint64_t kWords = lane_mask(32, 16);
    codes = ((codes & kBytes) | ((codes & ~kBytes) >> (8 - Bits))) & kPairs;
    codes = ((codes & kWords) | ((codes & ~kWords) >> (16 - 2 * Bits))) & kFours;
    return (codes & 0xffffffffU) | ((codes >> 32) << (4 * Bits));
  }
}

}  // namespace woq
