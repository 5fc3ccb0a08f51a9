#include "pack/packed_matrix.h"

#include <algorithm>
#include <vector>

#include "pack/bit_stream.h"

namespace woq {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Form form_of(const StoredWeight& weight) {
  Index span_steps = smaller(ceil_div(weight.k, kStep), kMaxSpanSteps);
  while (weight.group_size < weight.k && weight.group_size / kStep % span_steps != 0) --span_steps;
  return {Form::kCheckpoint,
          weight.n,
          weight.k,
          static_cast<Index>(weight.scale_type),
          weight.bits,
          span_steps,
          weight.zeros != nullptr ? 1 : 0};
}

Form form_of(const GgufWeight& weight) {
  const GgufType& type = weight.type;
  const Index blocks = std::ssize(weight.blocks) / type.block_bytes;
  require(weight.n > 0 && std::ssize(weight.blocks) % type.block_bytes == 0 && blocks % weight.n == 0,
          "each row must be whole blocks of its type");
  const Index k = blocks / weight.n * type.block_size;
  const auto scale_type = static_cast<Index>(type.scale_type);
  if (type.symmetric_bits != 0) return {Form::kCheckpoint, weight.n, k, scale_type, type.symmetric_bits, 1};
  return {Form::kFirstGgufType + (&type - gguf_types().data()), weight.n, k, scale_type};
}

// Returns the layout with its header's size and the fields that depend on the kind of matrix.
Layout plan_spans(const Form& form) {
  Layout layout = {};
  if (form.kind == Form::kCheckpoint) {
    require((form.bits == 2 || form.bits == 3 || form.bits == 4 || form.bits == 8) && form.span_steps > 0 &&
                form.span_steps <= kMaxSpanSteps,
            "a saved matrix has an unknown scheme");
    layout.bits = static_cast<int>(form.bits);
    layout.scale_type = static_cast<FloatType>(form.float_type);
    layout.has_zeros = form.has_zeros != 0;
    layout.span_steps = form.span_steps;
    layout.header_bytes = kPanel * (size_of(layout.scale_type) + (layout.has_zeros ? 1 : 0));
    return layout;
  }
  require(form.kind >= Form::kFirstGgufType && form.kind - Form::kFirstGgufType < std::ssize(gguf_types()),
          "a saved matrix has an unknown type");
  const GgufType& type = gguf_types()[form.kind - Form::kFirstGgufType];
  require(type.symmetric_bits == 0 && form.k % type.block_size == 0, "a saved matrix doesn't fit its type");
  const CodingTraits& coding = traits_of(type.format.coding);
  layout.bits = coding.bits;
  layout.scale_type = type.scale_type;
  layout.span_steps = type.block_size / kStep;
  const Index multiple_bytes = layout.span_steps * coding.groups * type.format.multiple_bits * kPanel / 8;
  layout.header_bytes = (kHalfLine + multiple_bytes) * (coding.has_offsets ? 2 : 1);
  layout.format = &type.format;
  layout.shared_steps = smaller(layout.span_steps, kSharedSteps);
  return layout;
}

Layout plan_layout(const Form& form) {
  form.check();
  Layout layout = plan_spans(form);
  with_format(layout, [&](auto format) {
    if (leaves_room<decltype(format)>()) layout.int8_limit = int8_limit(layout.bits);
  });
  layout.n = form.n;
  layout.k = form.k;
  layout.panels = ceil_div(form.n, kPanel);
  layout.steps = ceil_div(form.k, kStep);
  layout.span_bytes = layout.header_bytes + layout.span_steps * layout.bits * kLine;
  layout.panel_bytes =
      ceil_div(layout.steps, layout.span_steps) * layout.header_bytes + layout.steps * layout.bits * kLine;
  return layout;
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

// Returns the codebook with each magnitude replaced by its code.
std::vector<uint8_t> encode_codebook(const GgufWeight& weight) {
  require(std::ssize(weight.codebook) == weight.type.codebook_size, "the codebook has the wrong size");
  const int8_t* table = weight.type.format.table;
  uint8_t code_of[256];
  std::ranges::fill(code_of, kTableEntries);
  for (uint8_t code = 0; code < kTableEntries; ++code) {
    if (table[code] > 0) code_of[Index{table[code]} * weight.type.common_factor] = code;
  }
  std::vector<uint8_t> codes(weight.codebook.size());
  std::ranges::transform(weight.codebook, codes.begin(), [&](uint8_t magnitude) { return code_of[magnitude]; });
  require(std::ranges::count(codes, kTableEntries) == 0, "the codebook has a value that its type lacks");
  return codes;
}

// Writes the span of one block of each of a panel's outputs.
template <class Format>
void fill_span(const Block (&blocks)[kPanel], const Layout& layout, std::byte* to) {
  for (Index lane = 0; lane < kPanel; ++lane) {
    write_as(to + 2 * lane, blocks[lane].scale);
    if (Format::kHasOffsets) write_as(to + kHalfLine + 2 * lane, blocks[lane].offset);
  }
  std::byte* const steps = to + layout.header_bytes;
  to += Format::kHasOffsets ? kLine : kHalfLine;
  for (Index line = 0; to < steps; ++line) {
    for (Index lane = 0; lane < kPanel; ++lane, to += 4) {
      const uint8_t* fields = blocks[lane].multiples;
      write_as(to, layout.format->multiple_bits == 8
                       ? read_as<uint32_t>(fields + 4 * line)
                       : static_cast<uint32_t>(squeeze_codes<4>(read_as<uint64_t>(fields + 8 * line))));
    }
  }
  for (Index step = 0; step < layout.span_steps; ++step, to += Format::kBits * kLine) {
    for (Index lane = 0; lane < kPanel; ++lane) {
      uint32_t quads[kQuads];
      std::memcpy(quads, blocks[lane].codes + step * kStep, kStep);
      WOQ_UNROLL for (Index line = 0; line < Format::kBits; ++line) {
        write_as(to + line * kLine + 4 * lane, pack_line<Format::kBits>(quads, line));
      }
    }
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const StoredWeight& weight, const ThreadTeam& team)
    : form_(form_of(weight)), layout_(plan_layout(form_)) {
  std::byte* data = data_.allocate(bytes());
  team.for_each(layout_.panels, [&](Index index) {
    std::byte* to = data + index * layout_.panel_bytes;
    if ((index + 1) * kPanel > layout_.n) std::memset(to, 0, static_cast<size_t>(layout_.panel_bytes));
    with_width(layout_.bits,
               [&](auto width) { fill_panel<decltype(width)::kBits>(weight, layout_, index * kPanel, to); });
  });
}

PackedMatrix::PackedMatrix(const GgufWeight& weight, const ThreadTeam& team)
    : form_(form_of(weight)), layout_(plan_layout(form_)) {
  const std::vector<uint8_t> codebook = encode_codebook(weight);
  const Index spans = layout_.k / weight.type.block_size;
  std::byte* data = data_.allocate(bytes());
  team.for_each(layout_.panels, [&](Index index) {
    Block blocks[kPanel] = {};
    for (Index span = 0; span < spans; ++span) {
      for (Index row = index * kPanel; row < smaller((index + 1) * kPanel, layout_.n); ++row) {
        const uint8_t* from = &weight.blocks[(row * spans + span) * weight.type.block_bytes];
        weight.type.decode(from, codebook.data(), blocks[row % kPanel]);
      }
      std::byte* to = data + index * layout_.panel_bytes + span * layout_.span_bytes;
      with_format(layout_, [&](auto format) { fill_span<decltype(format)>(blocks, layout_, to); });
    }
  });
}

PackedMatrix::PackedMatrix(const Form& form, SavedPanels saved)
    : form_(form), layout_(plan_layout(form)), data_(std::move(saved), bytes()) {}

void PackedMatrix::read_row(Index row, float* out) const {
  with_format(layout_, [&](auto format) {
    for (Index step = 0; step < layout_.steps; ++step) {
      const Lane lane = read_lane<decltype(format)>(layout_, panel(row / kPanel), step, row % kPanel);
      for (Index i = 0; i < smaller(kStep, layout_.k - step * kStep); ++i) {
        out[step * kStep + i] = weight_at<decltype(format)>(lane, i);
      }
    }
  });
}

}  // namespace woq
