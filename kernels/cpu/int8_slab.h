// Expands a slab of weights for the tiled path of gemm_int8.h, and reads it back.
//
// The panels are interleaved line by line. `Step::expand` writes each step's codes, as `Step::kLines` lines. A
// checkpoint's spans keep their header, as floats. A GGUF type has no spans: each step's codes are followed by its
// groups' multiples, their offsets, and the block's scale.
#pragma once

#include "cpu/panel_reader.h"

namespace woq {

// A factor of 1, which takes no multiplication.
struct One {
  template <class Floats>
  WOQ_INLINE Floats operator*(Floats other) const {
    return other;
  }
};

template <class V, int Panels, Index Lines = kQuads, bool IsSymmetric = false>
struct ExpandedReader {
  const std::byte* at;
  const std::byte* header = nullptr;

  WOQ_INLINE void begin_span() {
    header = at;
    at += 2 * kLine * Panels;
  }
  WOQ_INLINE void next_step() { at += Lines * kLine * Panels; }
  [[nodiscard]] WOQ_INLINE auto scales(Index panel) const { return V::load(header + panel * kLine); }
  [[nodiscard]] WOQ_INLINE auto zero_factors(Index panel) const {
    if constexpr (IsSymmetric) {
      return One{};
    } else {
      return V::load(header + (Panels + panel) * kLine);
    }
  }
  template <int Q>
  [[nodiscard]] WOQ_INLINE auto quad(Index panel) const {
    return V::load_ints(line(Q, panel));
  }
  [[nodiscard]] WOQ_INLINE const std::byte* line(Index index, Index panel) const {
    return at + (index * Panels + panel) * kLine;
  }
};

// A GGUF type whose multiples an ISA has folded into its values, which leaves no product for each group.
struct Folded {
  static constexpr bool kInBlocks = true;
  static constexpr int kGroups = 1;
  static constexpr bool kHasOffsets = false;
  static constexpr int kFactors = 0;
};

template <class V, class Format, int Panels, Index CodeLines>
struct ExpandedBlockReader : ExpandedReader<V, Panels, CodeLines + Format::kGroups * Format::kFactors + 1> {
  static constexpr Index kLines = CodeLines + Format::kGroups * Format::kFactors + 1;

  WOQ_INLINE void begin_span() {}
  [[nodiscard]] WOQ_INLINE auto multiples(Index group, Index panel) const {
    return V::load_ints(this->line(CodeLines + group, panel));
  }
  [[nodiscard]] WOQ_INLINE auto group_offsets(Index step, Index group, Index panel) const {
    return V::load(this->line(step * kLines + CodeLines + Format::kGroups + group, panel));
  }
  // Returns the block's scale of the step before the current one.
  [[nodiscard]] WOQ_INLINE auto block_scales(Index panel) const { return V::load(this->line(-1, panel)); }
};

template <class V, class Step, int Panels, class Format>
static void expand_int8_as(const Slab& slab, std::byte* scratch) {
  for (Index panel = 0; panel < Panels; ++panel) {
    // At the matrix's edge the last panel is repeated, and ops/matmul.cpp drops the extra sums.
    PanelReader<V, Format, 1, false> reader(slab, smaller(panel, slab.panels - 1));
    std::byte* to = scratch + panel * kLine;
    const auto append = [&](typename V::Floats line) WOQ_LAMBDA_INLINE {
      V::store(to, line);
      to += Panels * kLine;
    };
    const auto append_ints = [&](typename V::Ints line) WOQ_LAMBDA_INLINE {
      V::store_ints(to, line);
      to += Panels * kLine;
    };
    for (Index left = slab.steps; left > 0; left -= slab.layout->span_steps) {
      reader.begin_span();
      if constexpr (!Format::kInBlocks) append(reader.scales(0)), append(reader.zero_factors(0));
      for (Index step = smaller(left, slab.layout->span_steps); step > 0; --step, reader.next_step()) {
        Step::template expand<Format>(reader, append_ints);
        if constexpr (Format::kInBlocks) {
          using Expanded = typename Step::template Expanded<Format>;
          if constexpr (Expanded::kFactors > 0) {
            WOQ_UNROLL for (int group = 0; group < Format::kGroups; ++group) append_ints(reader.multiples(group, 0));
          }
          if constexpr (Expanded::kHasOffsets) {
            WOQ_UNROLL for (int group = 0; group < Format::kGroups; ++group) append(reader.group_offsets(0, group, 0));
          }
          // Only the last of the steps that share the activations' scale needs it, and an unwritten line costs no
          // cache.
          if (((step - 1) & (slab.layout->shared_steps - 1)) == 0) V::store(to, reader.block_scales(0));
          to += Panels * kLine;
        }
      }
    }
  }
}

template <class V, class Step, int Panels>
static void expand_int8(const Slab& slab, std::byte* scratch) {
  with_format(*slab.layout, [&](auto format) {
    using Format = decltype(format);
    if constexpr (Step::template kTakes<Format>) expand_int8_as<V, Step, Panels, Format>(slab, scratch);
  });
}

}  // namespace woq
