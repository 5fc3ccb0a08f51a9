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
//
// A span is one quantization group, or a part of a long group with the scales repeated, so that ops/matmul.cpp can cut
// K between spans. Outputs and inputs past the matrix's edge are padding, with code 0.
#pragma once

#include "base/compiler.h"
#include "base/numeric.h"

namespace woq {

constexpr Index kPanel = 16;
constexpr Index kStep = 32;
constexpr int kQuads = 8;
constexpr Index kLine = 64;
constexpr Index kMaxSpanSteps = 8;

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

// Calls body(Constant<0>) to body(Constant<Count - 1>).
template <int Count, int I = 0, class Body>
static WOQ_INLINE void repeat(const Body& body) {
  if constexpr (I < Count) {
    body(Constant<I>{});
    repeat<Count, I + 1>(body);
  }
}

struct LaneGrid {
  float scale, zero;
};

// Unpacks one output's 32 codes in one step of a panel, and returns their scale and zero point.
template <int Bits>
static inline LaneGrid read_lane(const Layout& layout, const std::byte* panel, Index step, Index lane, uint8_t* codes) {
  const std::byte* span = panel + step / layout.span_steps * layout.span_bytes;
  const std::byte* lines = span + layout.header_bytes + step % layout.span_steps * Bits * kLine + lane * 4;
  repeat<kQuads>([&](auto quad) {
    constexpr Index kQuad = decltype(quad)::kValue;
    write_as(codes + 4 * kQuad,
             unpack_quad<Bits, kQuad>([&](Index i) { return read_as<uint32_t>(lines + i * kLine); }));
  });
  const int zero = layout.has_zeros ? read_as<uint8_t>(span + layout.header_bytes - kPanel + lane) : 1 << (Bits - 1);
  return {read_float(span, lane, layout.scale_type), static_cast<float>(zero)};
}

}  // namespace woq
