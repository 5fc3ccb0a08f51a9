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

// Exchanges the bits under `mask` with those `distance` above them.
WOQ_INLINE uint32_t swapped(uint32_t word, uint32_t mask, int distance) {
  const uint32_t moved = (word ^ (word >> distance)) & mask;
  return word ^ moved ^ (moved << distance);
}

// Returns one output's part of a line, given the words of that step in the file's bit stream.
template <int Bits>
WOQ_INLINE uint32_t line_of(const uint32_t (&words)[Bits][kPanel], Index lane, Index line) {
  if (Bits == 8) return words[line][lane];
  if (Bits == 4) return swapped(swapped(words[line][lane], 0x0000ff00U, 8), 0x00f000f0U, 4);
  if (Bits == 2) return swapped(swapped(words[line][lane], 0x0000f0f0U, 12), 0x00cc00ccU, 6);
  uint32_t quads[kQuads];
  WOQ_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    const int word = 4 * Bits * quad / 32;
    const int shift = 4 * Bits * quad % 32;
    const uint32_t four =
        words[word][lane] >> shift | (shift + 4 * Bits > 32 ? words[word + 1][lane] << (32 - shift) % 32 : 0);
    const uint32_t pairs = (four & 0x3fU) | (four & 0xfc0U) << 10;
    quads[quad] = (pairs | pairs << 5) & 0x07070707U;
  }
  return pack_line<Bits>(quads, line);
}

void fill_header(const StoredWeight& weight, Index first_row, Index group, std::byte* header) {
  const Index groups = ceil_div(weight.k, weight.group_size);
  const Index scale_bytes = size_of(weight.scale_type);
  const Index rows = smaller(kPanel, weight.n - first_row);
  for (Index lane = 0, at = first_row * groups + group; lane < rows; ++lane, at += groups) {
    scale_bytes == 2 ? write_as(header + lane * 2, read_as<uint16_t>(weight.scales + at * 2))
                     : write_as(header + lane * 4, read_as<uint32_t>(weight.scales + at * 4));
    if (weight.zeros != nullptr) write_as(header + kPanel * scale_bytes + lane, weight.zeros[at]);
  }
}

// Repacks a panel one step at a time, for all 16 outputs at once, which lets the compiler vectorize it.
template <int Bits>
void fill_panel(const StoredWeight& weight, const Layout& layout, Index first_row, std::byte* to) {
  const Index row_bytes = packed_row_bytes(weight.k, Bits);
  const Index rows = smaller(kPanel, weight.n - first_row);
  for (Index step = 0; step < layout.steps; ++step) {
    if (step % layout.span_steps == 0) {
      fill_header(weight, first_row, step * kStep / weight.group_size, to);
      to += layout.header_bytes;
    }
    const std::byte* stream = weight.packed + first_row * row_bytes + step * 4 * Bits;
    const auto word_at = [&](Index i) { return read_as<uint32_t>(stream + i % kPanel * row_bytes + i / kPanel * 4); };
    const Index count = smaller(Index{Bits}, row_bytes / 4 - step * Bits);
    uint32_t words[Bits][kPanel];
    if (rows == kPanel && count == Bits) {
      WOQ_UNROLL for (Index word = 0; word < Bits; ++word) {
        WOQ_UNROLL for (Index lane = 0; lane < kPanel; ++lane) words[word][lane] = word_at(word * kPanel + lane);
      }
    } else {
      for (Index i = 0; i < Bits * kPanel; ++i) {
        words[i / kPanel][i % kPanel] = i % kPanel < rows && i / kPanel < count ? word_at(i) : 0;
      }
    }
    WOQ_UNROLL for (Index line = 0; line < Bits; ++line, to += kLine) {
      WOQ_NO_UNROLL for (Index lane = 0; lane < kPanel; ++lane) write_as(to + 4 * lane, line_of(words, lane, line));
    }
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const StoredWeight& weight, const ThreadTeam& team) : layout_(plan_layout(weight)) {
  std::byte* data = data_.reserve(bytes());
  team.for_each(layout_.panels, [&](Index index) {
    std::byte* to = data + index * layout_.panel_bytes;
    if ((index + 1) * kPanel > layout_.n) std::memset(to, 0, static_cast<size_t>(layout_.panel_bytes));
    with_width(layout_.bits,
               [&](auto width) { fill_panel<decltype(width)::kBits>(weight, layout_, index * kPanel, to); });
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
