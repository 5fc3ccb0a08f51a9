// The memory layout of a quantized matrix. Every ISA and compute type reads this one layout.
//
//   matrix  one panel after another
//   panel   16 outputs, over all inputs: one span after another
//   span    [16 scales][16 zero points, one byte each, if asym][step][step]...
//   step    32 inputs: `bits` lines of 64 bytes
//   quad    16 outputs x 4 consecutive inputs, a byte each. A step unpacks to eight quads
//
// Bytes 4c to 4c+3 of every line belong to output c, so a vector lane owns an output and there are no
// horizontal sums. A byte of line L holds, from its high bits to its low ones, these quads:
//
//   8 bits  [ L ]
//   4 bits  [ 2L+1 | 2L ]
//   2 bits  [ 4L+3 | 4L+2 | 4L+1 | 4L ]
//   3 bits  line 0 [ 6, low two bits | 1 | 0 ]   line 1 [ 7, low two bits | 3 | 2 ]
//           line 2 [ 7, top bit | 6, top bit | 5 | 4 ]
//   5 bits  lines 0 to 2 [ L+5, low three bits | L ]
//           line 3 [ 7, bit 3 | 5, top two bits | 3 ]   line 4 [ 7, top bit | 6, top two bits | 4 ]
//   6 bits  lines 0 to 2 [ 3, bits 2L+1 and 2L | L ], and the same in lines 3 to 5 for quads 4 to 7
//
// A span is one quantization group, or a part of a long group with the scales repeated, so that ops/matmul.cpp can cut
// K between spans. Outputs and inputs past the matrix's edge are padding, with code 0.
//
// A GGUF type (see block_format.h) has a span for each block of the file, with another header:
//
//   span    [16 scales][16 offsets, if it has them][lines of multiples, if it has them][step][step]...
//
// An output's multiples fill its part of those lines from the low bits up, in the order of the groups.
#pragma once

#include <utility>

#include "base/compiler.h"
#include "base/numeric.h"
#include "pack/block_format.h"

namespace woq {

constexpr Index kPanel = 16;
constexpr Index kStep = 32;
constexpr int kQuads = 8;
constexpr Index kLine = 64;
constexpr Index kMaxSpanSteps = 8;
constexpr Index kHalfLine = kLine / 2;  // 16 floats of 16 bits
// With blocks of 256, int8 activations have one scale for this many steps. Their groups then add up as integers.
// That is still twice as fine as llama.cpp's rounding for these types.
constexpr Index kSharedSteps = 4;

// Returns the largest magnitude of an int8 activation that meets values of so many bits. With up to four, the sum of a
// value and an activation fits a byte, as cpu/step_winograd_bytes.h needs.
static constexpr int int8_limit(int bits) { return bits > 4 ? 127 : 128 - (1 << (bits - 1)); }

struct Layout {
  Index n, k;
  int bits;
  FloatType scale_type;
  bool has_zeros;
  Index panels;
  Index steps;         // steps in each panel
  Index span_steps;    // steps in each span; the last span may have fewer
  Index header_bytes;  // a span's scales and zero points
  Index span_bytes;
  Index panel_bytes;
  const BlockFormat* format = nullptr;  // null for a checkpoint's schemes
  Index shared_steps = 1;               // steps that share one scale of int8 activations
  int int8_limit = 127;                 // their largest magnitude
};

// Returns quad Q of a step. `line(i)` loads line i as 32-bit lanes: a whole vector, or one output's uint32_t.
template <int Bits, int Q, class Lines>
static WOQ_INLINE auto unpack_quad(const Lines& line) {
  if constexpr (Bits == 8) {
    return line(Q);
  } else if constexpr (Bits == 4) {
    return (line(Q / 2) >> (Q % 2 * 4)) & 0x0f0f0f0fU;
  } else if constexpr (Bits == 2) {
    return (line(Q / 4) >> (Q % 4 * 2)) & 0x03030303U;
  } else if constexpr (Bits == 6 && Q % 4 < 3) {
    return line(Q - Q / 4) & 0x3f3f3f3fU;
  } else if constexpr (Bits == 6) {
    constexpr int kFirst = Q / 4 * 3;
    return ((line(kFirst) >> 6) & 0x03030303U) | ((line(kFirst + 1) >> 4) & 0x0c0c0c0cU) |
           ((line(kFirst + 2) >> 2) & 0x30303030U);
  } else if constexpr (Bits == 5 && Q < 5) {
    return line(Q) & 0x1f1f1f1fU;
  } else if constexpr (Bits == 5 && Q < 7) {
    return ((line(Q - 5) >> 5) & 0x07070707U) | ((line(Q - 2) >> 2) & 0x18181818U);
  } else if constexpr (Bits == 5) {
    return ((line(2) >> 5) & 0x07070707U) | ((line(3) >> 4) & 0x08080808U) | ((line(4) >> 3) & 0x10101010U);
  } else if constexpr (Q < 6) {
    return (line(Q / 2) >> (Q % 2 * 3)) & 0x07070707U;
  } else {
    return ((line(Q - 6) >> 6) & 0x03030303U) | ((line(2) >> (Q - 2)) & 0x04040404U);
  }
}

// The inverse of unpack_quad for one output: returns its part of line `line`, given its eight quads.
template <int Bits>
static WOQ_INLINE uint32_t pack_line(const uint32_t* quads, Index line) {
  if constexpr (Bits == 8) {
    return quads[line];
  } else if constexpr (Bits == 4) {
    return quads[2 * line] | quads[2 * line + 1] << 4;
  } else if constexpr (Bits == 2) {
    return quads[4 * line] | quads[4 * line + 1] << 2 | quads[4 * line + 2] << 4 | quads[4 * line + 3] << 6;
  } else if constexpr (Bits == 6) {
    return quads[line + line / 3] | (quads[line / 3 * 4 + 3] >> line % 3 * 2 & 0x03030303U) << 6;
  } else if constexpr (Bits == 5) {
    if (line < 3) return quads[line] | (quads[line + 5] & 0x07070707U) << 5;
    return quads[line] | (quads[line + 2] & 0x18181818U) << 2 | (quads[7] >> line & 0x01010101U) << 7;
  } else {
    const uint32_t top =
        line < 2 ? (quads[6 + line] & 0x03030303U) << 6 : (quads[6] & 0x04040404U) << 4 | (quads[7] & 0x04040404U) << 5;
    return quads[2 * line] | quads[2 * line + 1] << 3 | top;
  }
}

template <int I>
struct Constant {
  static constexpr int kValue = I;
};

template <class Body, int... I>
static WOQ_INLINE void call_each(const Body& body, std::integer_sequence<int, I...> /*indices*/) {
  (body(Constant<I>{}), ...);
}

// Calls body(Constant<0>) to body(Constant<Count - 1>). Recursion would have the compiler optimize each call many
// times.
template <int Count, class Body>
static WOQ_INLINE void repeat(const Body& body) {
  call_each(body, std::make_integer_sequence<int, Count>{});
}

// A checkpoint's bit width as a type, for templates. `Coded` is the same for a GGUF type.
template <int Bits>
struct Width {
  static constexpr bool kInBlocks = false;
  static constexpr int kBits = Bits;
  static constexpr int kValueBits = Bits;
  static constexpr int kGroups = 1;
  static constexpr int kZero = 0;  // A checkpoint's zero points are data.
  static constexpr bool kHasTable = false;
  static constexpr bool kHasOffsets = false;
};

// Whether a `Width` or a `Coded` has the lower `int8_limit`. Groups of 16 would gain too little from it.
template <class Format>
static constexpr bool leaves_room() {
  return Format::kValueBits <= 4 && Format::kGroups == 1;
}

// Calls body(Width<bits>), which turns a run-time bit width into a compile-time constant.
template <class Body>
static inline void with_width(int bits, const Body& body) {
  switch (bits) {
    case 2:
      return body(Width<2>{});
    case 3:
      return body(Width<3>{});
    case 4:
      return body(Width<4>{});
    default:
      return body(Width<8>{});
  }
}

// Calls `body` with the `Coded` of a coding.
template <int I = 0, class Body>
static inline void with_coding(Coding coding, const Body& body) {
  if constexpr (I + 1 < kCodingCount) {
    if (static_cast<int>(coding) != I) return with_coding<I + 1>(coding, body);
  }
  body(Coded<I>{});
}

// Calls `body` with a layout's `Width` or `Coded`.
template <class Body>
static inline void with_format(const Layout& layout, const Body& body) {
  layout.format == nullptr ? with_width(layout.bits, body) : with_coding(layout.format->coding, body);
}

// One step of one output, unpacked. A weight is (value - zero) * scale, plus its group's offset if it has one.
struct Lane {
  uint8_t values[kStep];
  float zero;
  float scales[kMaxGroups], offsets[kMaxGroups];
  float block_scale;  // In a GGUF type, a group's scale is this times its multiple.
  int32_t multiples[kMaxGroups];
};

template <class Format>
static inline Lane read_lane(const Layout& layout, const std::byte* panel, Index step, Index lane) {
  const std::byte* span = panel + step / layout.span_steps * layout.span_bytes;
  const std::byte* lines = span + layout.header_bytes + step % layout.span_steps * Format::kBits * kLine + lane * 4;
  Lane result = {};
  repeat<kQuads>([&](auto quad) {
    constexpr Index kQuad = decltype(quad)::kValue;
    write_as(result.values + 4 * kQuad,
             unpack_quad<Format::kBits, kQuad>([&](Index i) { return read_as<uint32_t>(lines + i * kLine); }));
  });
  result.block_scale = result.scales[0] = read_float(span, lane, layout.scale_type);
  if constexpr (Format::kInBlocks) {
    const BlockFormat& format = *layout.format;
    result.zero = Format::kZero;
    result.block_scale *= format.unit;
    result.multiples[0] = 1;
    if constexpr (Format::kHasTable) {
      for (uint8_t& value : result.values) value = static_cast<uint8_t>(format.table[value] + Format::kZero);
    }
    const float offset = result.offsets[0] =
        Format::kHasOffsets ? read_float(span, kPanel + lane, FloatType::kFp16) : 0;
    for (Index group = 0; format.multiple_bits != 0 && group < Format::kGroups; ++group) {
      const auto field = [&](Index factor) {
        const Index index = (step % layout.span_steps * Format::kGroups + group) * Format::kFactors + factor;
        const Index bit = index * format.multiple_bits;
        const auto word = read_as<uint32_t>(span + Format::kFactors * kHalfLine + bit / 32 * kLine + lane * 4);
        return static_cast<int32_t>(word >> bit % 32 & ((1U << format.multiple_bits) - 1));
      };
      result.multiples[group] = field(0) * Format::kGain + Format::kBias;
      result.scales[group] = static_cast<float>(result.multiples[group]) * result.block_scale;
      if (Format::kHasOffsets) result.offsets[group] = (0 - static_cast<float>(field(1))) * offset;
    }
  } else {
    result.zero = static_cast<float>(layout.has_zeros ? read_as<uint8_t>(span + layout.header_bytes - kPanel + lane)
                                                      : 1 << (Format::kBits - 1));
  }
  return result;
}

template <class Format>
static WOQ_INLINE float weight_at(const Lane& lane, Index input) {
  const Index group = input * Format::kGroups / kStep;
  const float product = (static_cast<float>(lane.values[input]) - lane.zero) * lane.scales[group];
  return Format::kHasOffsets ? product + lane.offsets[group] : product;
}

}  // namespace woq
