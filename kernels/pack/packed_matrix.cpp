#include "pack/packed_matrix.h"

#include "pack/bit_stream.h"

namespace woq {
namespace {

Layout plan_layout(const StoredWeight& weight) {
  const Index steps = ceil_div(weight.k, kStep);
  Index span_steps = smaller(steps, kMaxSpanSteps);
  while (weight.group_size < weight.k && weight.group_size / kStep % span_steps != 0) --span_steps;
  const Index header_bytes = kPanel * (size_of(weight.scale_type) + (weight.zeros != nullptr ? 1 : 0));
  const Index step_bytes = weight.bits * kLine;
  return {.n = weight.n,
          .k = weight.k,
          .bits = weight.bits,
          .scale_type = weight.scale_type,
          .has_zeros = weight.zeros != nullptr,
          .panels = ceil_div(weight.n, kPanel),
          .steps = steps,
          .span_steps = span_steps,
          .header_bytes = header_bytes,
          .span_bytes = header_bytes + span_steps * step_bytes,
          .panel_bytes = ceil_div(steps, span_steps) * header_bytes + steps * step_bytes};
}

// Moves 32 codes of one output from the file's bit stream to that output's lane of a step.
template <int Bits>
WOQ_INLINE void fill_step(const std::byte* stream, std::byte* lane) {
  uint32_t quads[kQuads];
  for (Index eight = 0; eight < 4; ++eight) {
    uint64_t word = 0;
    std::memcpy(&word, stream + eight * Bits, Bits);
    const uint64_t codes = spread_codes<Bits>(word);
    quads[2 * eight] = static_cast<uint32_t>(codes);
    quads[2 * eight + 1] = static_cast<uint32_t>(codes >> 32);
  }
  for (Index line = 0; line < Bits; ++line) write_as(lane + line * kLine, pack_line<Bits>(quads, line));
}

// At 4 bits, a line's part is a word of the stream with its two halves' nibbles interleaved: two swaps, which take
// half the time of spreading the codes out.
template <>
WOQ_INLINE void fill_step<4>(const std::byte* stream, std::byte* lane) {
  for (Index half = 0; half < 2; ++half) {
    auto words = read_as<uint64_t>(stream + 8 * half);
    uint64_t moved = (words ^ (words >> 8)) & 0x0000ff000000ff00U;
    words ^= moved | moved << 8;
    moved = (words ^ (words >> 4)) & 0x00f000f000f000f0U;
    words ^= moved | moved << 4;
    write_as(lane + 2 * half * kLine, static_cast<uint32_t>(words));
    write_as(lane + (2 * half + 1) * kLine, static_cast<uint32_t>(words >> 32));
  }
}

template <int Bits>
void fill_row(const StoredWeight& weight, const Layout layout, Index row, std::byte* span) {
  constexpr Index kStreamBytes = kStep * Bits / 8;
  const Index lane = row % kPanel;
  const Index scale_bytes = size_of(weight.scale_type);
  const Index row_bytes = packed_row_bytes(weight.k, Bits);
  const Index whole_steps = row_bytes / kStreamBytes;
  const std::byte* stream = weight.packed + row * row_bytes;
  Index group = row * ceil_div(weight.k, weight.group_size);
  Index group_end = weight.group_size;

  for (Index first = 0; first < layout.steps; first += layout.span_steps, span += layout.span_bytes) {
    if (first * kStep >= group_end) ++group, group_end += weight.group_size;
    if (scale_bytes == 2) {
      std::memcpy(span + lane * 2, weight.scales + group * 2, 2);
    } else {
      std::memcpy(span + lane * 4, weight.scales + group * 4, 4);
    }
    if (layout.has_zeros) write_as(span + kPanel * scale_bytes + lane, weight.zeros[group]);
    std::byte* lines = span + layout.header_bytes + lane * 4;
    for (Index step = first; step < smaller(first + layout.span_steps, layout.steps); ++step, lines += Bits * kLine) {
      if (step < whole_steps) {
        fill_step<Bits>(stream + step * kStreamBytes, lines);
      } else {
        std::byte tail[kStreamBytes] = {};
        std::memcpy(tail, stream + step * kStreamBytes, static_cast<size_t>(row_bytes % kStreamBytes));
        fill_step<Bits>(tail, lines);
      }
    }
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const StoredWeight& weight, const ThreadTeam& team) : layout_(plan_layout(weight)) {
  std::byte* data = data_.reserve(bytes());
  team.for_each(layout_.panels, [&](Index index) {
    std::byte* to = data + index * layout_.panel_bytes;
    const Index end = smaller(layout_.n, (index + 1) * kPanel);
    if (end % kPanel != 0) std::memset(to, 0, static_cast<size_t>(layout_.panel_bytes));
    with_width(layout_.bits, [&](auto width) {
      for (Index row = index * kPanel; row < end; ++row) fill_row<decltype(width)::kBits>(weight, layout_, row, to);
    });
  });
}

void PackedMatrix::read_row(Index row, float* out) const {
  with_width(layout_.bits, [&](auto width) {
    for (Index step = 0; step < layout_.steps; ++step) {
      uint8_t codes[kStep];
      const LaneGrid grid = read_lane<decltype(width)::kBits>(layout_, panel(row / kPanel), step, row % kPanel, codes);
      for (Index i = 0; i < smaller(kStep, layout_.k - step * kStep); ++i) {
        out[step * kStep + i] = (static_cast<float>(codes[i]) - grid.zero) * grid.scale;
      }
    }
  });
}

}  // namespace woq
