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
enum class Coding : uint8_t { kQ2, kQ3, kTable3, kQ4, kTable4, kQ5, kCentredQ5, kQ6 };

struct CodingTraits {
  int bits;
  int groups;  // groups in each step
  int zero;    // 0 if groups have offsets
  bool has_table;
};

// These are in the order of `Coding`. A table's values are below twice its zero.
constexpr CodingTraits kCodings[] = {{2, 2, 0, false},  {3, 2, 4, false}, {3, 2, 64, true},  {4, 1, 0, false},
                                     {4, 1, 128, true}, {5, 1, 0, false}, {5, 1, 16, false}, {6, 2, 32, false}};
constexpr int kCodingCount = sizeof kCodings / sizeof *kCodings;
constexpr int kMaxGroups = 2;
constexpr int kTableEntries = 16;

static constexpr const CodingTraits& traits_of(Coding coding) { return kCodings[static_cast<int>(coding)]; }

// A coding as a type, for templates.
template <int I>
struct Coded {
  static constexpr bool kInBlocks = true;
  static constexpr int kBits = kCodings[I].bits;
  static constexpr int kGroups = kCodings[I].groups;
  static constexpr int kZero = kCodings[I].zero;
  static constexpr bool kHasTable = kCodings[I].has_table;
  static constexpr bool kHasOffsets = kZero == 0;
  static constexpr int kFactors = kHasOffsets ? 2 : 1;  // a group's scale, and its offset
  // Q3_K's products of a code and a multiple are so small that their sum over 128 inputs is exact in fp32. Its
  // block's scale is applied after that sum, so an ISA is free to fold the multiples into the codes.
  static constexpr bool kScalesLast = static_cast<Coding>(I) == Coding::kQ3;
  static constexpr bool kFolded = false;
  static constexpr int kValueBits = !kHasTable ? kBits : kZero == 128 ? 8 : 7;
};

struct BlockFormat {
  Coding coding;
  // A multiple is stored as an unsigned field of this many bits: 4 or 8. It is 0 if blocks are of 32 and have none.
  int multiple_bits = 0;
  // A scale's multiple is field * gain + bias. An offset's is -field.
  float gain = 1, bias = 0;
  int8_t table[kTableEntries] = {};  // each code's value minus the zero
};

}  // namespace woq
