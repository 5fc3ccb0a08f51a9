// How the codes of a GGUF type stand for weights, in the panels of layout.h.
//
// A group is 16 or 32 inputs of one output. Its weights are  scale * (value - zero)  or  scale * value + offset,  where
// a value is a code, or its entry in a table. In a type with blocks of 256, a group's scale is its block's times a
// small integer, the multiple, and so is its offset. Those products are exact in fp32, so every weight is the file's
// own.
#pragma once

#include "base/numeric.h"

namespace woq {

// The part of a type that a tile body is compiled for. Several types share one.
enum class Coding : uint8_t { kQ2, kQ3, kTable3, kQ4, kTable4, kNarrowTable4, kQ5, kCentredQ5, kQ6 };

struct CodingTraits {
  int bits;
  int groups;      // groups in each step
  int value_bits;  // the width of a value, once a table has replaced its code
  bool has_offsets = false, has_table = false;
  int gain = 1, bias = 0;  // A scale's multiple is its field * gain + bias. An offset's is minus its field.
};

// These are in the order of `Coding`.
constexpr CodingTraits kCodings[] = {{.bits = 2, .groups = 2, .value_bits = 2, .has_offsets = true},
                                     {.bits = 3, .groups = 2, .value_bits = 3, .bias = -32},
                                     {.bits = 3, .groups = 2, .value_bits = 7, .has_table = true, .gain = 2, .bias = 1},
                                     {.bits = 4, .groups = 1, .value_bits = 4, .has_offsets = true},
                                     {.bits = 4, .groups = 1, .value_bits = 8, .has_table = true, .bias = -32},
                                     {.bits = 4, .groups = 1, .value_bits = 6, .has_table = true, .gain = 2, .bias = 1},
                                     {.bits = 5, .groups = 1, .value_bits = 5, .has_offsets = true},
                                     {.bits = 5, .groups = 1, .value_bits = 5},
                                     {.bits = 6, .groups = 2, .value_bits = 6, .bias = -128}};
constexpr int kCodingCount = sizeof kCodings / sizeof *kCodings;
constexpr int kMaxGroups = 2;
constexpr int kTableEntries = 16;

static constexpr const CodingTraits& traits_of(Coding coding) { return kCodings[static_cast<int>(coding)]; }
static constexpr int zero_of(const CodingTraits& coding) {
  return coding.has_offsets ? 0 : 1 << (coding.value_bits - 1);
}

// A coding as a type, for templates.
template <int I>
struct Coded {
  static constexpr bool kInBlocks = true;
  static constexpr int kBits = kCodings[I].bits;
  static constexpr int kGroups = kCodings[I].groups;
  static constexpr int kValueBits = kCodings[I].value_bits;
  static constexpr int kZero = zero_of(kCodings[I]);
  static constexpr bool kHasTable = kCodings[I].has_table;
  static constexpr bool kHasOffsets = kCodings[I].has_offsets;
  static constexpr int kFactors = kHasOffsets ? 2 : 1;  // a group's scale, and its offset
  static constexpr int kGain = kCodings[I].gain;
  static constexpr int kBias = kCodings[I].bias;
};

struct BlockFormat {
  Coding coding;
  // A multiple is stored as an unsigned field of this many bits: 4 or 8. It is 0 if blocks are of 32 and have none.
  int multiple_bits = 0;
  float unit = 1;                    // a power of two that multiplies each block's scale, so that multiples are whole
  int8_t table[kTableEntries] = {};  // each code's value minus the zero
};

}  // namespace woq
