// The int8 GEMM, for every ISA.
//
// Activations are symmetric int8 values a, with one scale d for each block of 32. With unsigned codes u, a
// span adds  scale * (sum over its blocks of d * dot(u, a)  -  zero * t),  where t = sum of d * sum(a).
// The zero point is data, so sym and asym run the same instructions, and negative scales need no care.
//
// With a GGUF type, `shared_steps` blocks have one d, and together they add
// d * (sum over their groups of  scale * (dot(u, a) - zero * sum(a))  or  scale * dot(u, a) + offset * sum(a)).
// The zero is a constant of the type, so its term is the integer at which the dot product starts, and costs nothing.
// Q3_K takes each group's multiple in place of its scale, and multiplies the sum by its block's scale.
#pragma once

#include <type_traits>

#include "cpu/panel_reader.h"

namespace woq {

struct Int8Block {
  int8_t values[kStep];
  float scale;       // d
  int32_t centring;  // -128 * sum(a): what subtracting 128 from every code adds to a dot product
  union {
    float zero_term;               // -t, in a span's first block
    int32_t starts[kMaxGroups];    // for a GGUF type with a zero: each group's -zero * sum(a)
    float group_sums[kMaxGroups];  // for a GGUF type with offsets: each group's sum(a)
  };
};

// Pointers to where the fields of one block of activations are stored.
struct Int8Place {
  int8_t* values;
  float *scale, *zero_term;
  int32_t* centring = nullptr;
};

// Rounds one row of activations to int8 blocks. `place(step)` returns the Int8Place for a step's block.
template <class V, class Place>
static WOQ_INLINE void round_to_int8(const Layout& layout, const float* x, const Place& place) {
  for (Index first = 0; first < layout.steps; first += layout.span_steps) {
    float total = 0;
    for (Index step = first; step < smaller(first + layout.span_steps, layout.steps); ++step) {
      float padded[kStep];
      const float* inputs = step_inputs(x, step, layout.k, padded);
      const float largest = V::largest_magnitude(inputs, kStep);
      const float scale = largest / 127;  // NaN and infinity reach the output through this
      const Int8Place to = place(step);
      int32_t sum = 0;
      if (largest >= kTinyBlock && bits_of(largest) < kInfinityBits) {
        const HalfSums sums = V::store_int8(inputs, 127 / largest, to.values);
        sum = sums.first + sums.second;
      } else {
        std::memset(to.values, 0, kStep);
      }
      *to.scale = scale;
      if (to.centring != nullptr) *to.centring = -128 * sum;
      total += scale * static_cast<float>(sum);
    }
    *place(first).zero_term = -total;
  }
}

// Rounds one row of activations for a GGUF type, to blocks that are `stride` apart.
template <class V>
static void round_for_blocks(const Layout& layout, const float* x, Int8Block* block, Index stride) {
  const CodingTraits coding = traits_of(layout.format->coding);
  const Index shared_steps = layout.shared_steps;
  for (Index left = layout.steps; left > 0; left -= shared_steps) {
    const float largest = V::largest_magnitude(x, shared_steps * kStep);
    const bool in_range = largest >= kTinyBlock && bits_of(largest) < kInfinityBits;
    const float scale = largest / 127;
    const float factor = 127 / largest;
    for (Index step = 0; step < shared_steps; ++step, x += kStep, block += stride) {
      HalfSums sums = {};
      if (in_range) {
        sums = V::store_int8(x, factor, block->values);
      } else {
        std::memset(block->values, 0, kStep);
      }
      block->scale = scale;
      const int32_t sum = sums.first + sums.second;
      block->centring = -128 * sum;
      const int32_t first = coding.groups == 1 ? sum : sums.first;
      if (coding.zero == 0) {
        block->group_sums[0] = static_cast<float>(first);
        block->group_sums[1] = static_cast<float>(sums.second);
      } else {
        block->starts[0] = -coding.zero * first;
        block->starts[1] = -coding.zero * sums.second;
      }
    }
  }
}

template <class V>
static void prepare_int8(const Layout& layout, const float* x, Index stride, Index rows, std::byte* out) {
  auto* blocks = reinterpret_cast<Int8Block*>(out);
  for (Index row = 0; row < rows; ++row) {
    if (layout.format != nullptr) {
      round_for_blocks<V>(layout, x + row * stride, blocks + row, rows);
      continue;
    }
    round_to_int8<V>(layout, x + row * stride, [&](Index step) {
      Int8Block& block = blocks[step * rows + row];
      return Int8Place{block.values, &block.scale, &block.zero_term, &block.centring};
    });
  }
}

// Reads what expand_int8 wrote: the packed layout again, with a byte for each code, floats for scales and
// zero points, and the panels interleaved line by line.
template <class V, int Panels, bool SameZeros = false>
struct ExpandedReader {
  const std::byte* at;
  const std::byte* header = nullptr;

  WOQ_INLINE void begin_span() {
    header = at;
    at += 2 * kLine * Panels;
  }
  WOQ_INLINE void next_step() { at += kQuads * kLine * Panels; }
  [[nodiscard]] WOQ_INLINE auto scales(Index panel) const { return V::load(header + panel * kLine); }
  [[nodiscard]] WOQ_INLINE auto zeros(Index panel) const {
    return V::load(header + (Panels + (SameZeros ? 0 : panel)) * kLine);
  }
  template <int Q>
  [[nodiscard]] WOQ_INLINE auto quad(Index panel) const {
    return V::load_ints(at + (Index{Q} * Panels + panel) * kLine);
  }
};

// Q3_K after an ISA has expanded it with PanelReader::folded_quad. That leaves no product for each group.
struct Folded {
  static constexpr bool kInBlocks = true;
  static constexpr int kGroups = 1;
  static constexpr bool kHasOffsets = false;
  static constexpr bool kScalesLast = true;
  static constexpr bool kFolded = true;
  static constexpr int kFactors = 0;
  static constexpr int kValueBits = 8;
};

template <class Format, class Step>
using ExpandedFormat = std::conditional_t<Format::kScalesLast && Step::kFolds, Folded, Format>;

// ExpandedReader for a GGUF type. It has no spans. After a step's quads come its groups' factors, and then the block's
// scale if that is applied last.
template <class V, class Format, int Panels>
struct ExpandedBlockReader : ExpandedReader<V, Panels> {
  static constexpr Index kLines = kQuads + Format::kGroups * Format::kFactors + (Format::kScalesLast ? 1 : 0);

  WOQ_INLINE void begin_span() {}
  WOQ_INLINE void next_step() { this->at += kLines * kLine * Panels; }
  [[nodiscard]] WOQ_INLINE auto group_scales(Index group, Index panel) const {
    return V::load(this->at + ((kQuads + group * Format::kFactors) * Panels + panel) * kLine);
  }
  [[nodiscard]] WOQ_INLINE auto group_multiples(Index group, Index panel) const { return group_scales(group, panel); }
  [[nodiscard]] WOQ_INLINE auto group_offsets(Index group, Index panel) const {
    return group_scales(group, Panels + panel);
  }
  // Returns the block's scale of the step before the current one.
  [[nodiscard]] WOQ_INLINE auto scales(Index panel) const { return V::load(this->at + (panel - Panels) * kLine); }
};

// Returns what a group's dot product is multiplied by.
template <class Format, class Reader>
static WOQ_INLINE auto group_factors(const Reader& weights, int group, Index panel) {
  return Format::kScalesLast ? weights.group_multiples(group, panel) : weights.group_scales(group, panel);
}

template <class V, class Step, int Panels, class Format>
static void expand_int8_as(const Slab& slab, std::byte* scratch) {
  constexpr bool kFolded = Format::kScalesLast && Step::kFolds;
  for (Index panel = 0; panel < Panels; ++panel) {
    // At the matrix's edge the last panel is repeated, and ops/matmul.cpp drops the extra sums.
    PanelReader<V, Format, 1, false> reader(slab, smaller(panel, slab.panels - 1));
    std::byte* to = scratch + panel * kLine;
    const auto append = [&](typename V::Floats line) WOQ_LAMBDA_INLINE {
      V::store(to, line);
      to += Panels * kLine;
    };
    for (Index left = slab.steps; left > 0; left -= slab.layout->span_steps) {
      reader.begin_span();
      if constexpr (!Format::kInBlocks) append(reader.scales(0)), append(reader.zeros(0));
      for (Index step = smaller(left, slab.layout->span_steps); step > 0; --step, reader.next_step()) {
        typename V::Ints quads[kQuads];
        repeat<kQuads>([&](auto quad) WOQ_LAMBDA_INLINE {
          constexpr int kQuad = decltype(quad)::kValue;
          if constexpr (kFolded) {
            quads[kQuad] = reader.template folded_quad<kQuad>(0);
          } else {
            quads[kQuad] = reader.template quad<kQuad>(0);
          }
        });
        Step::arrange(quads);
        WOQ_UNROLL for (int quad = 0; quad < kQuads; ++quad, to += Panels * kLine) V::store_ints(to, quads[quad]);
        if constexpr (Format::kInBlocks && !kFolded) {
          WOQ_UNROLL for (int group = 0; group < Format::kGroups; ++group) {
            append(group_factors<Format>(reader, group, 0));
            if constexpr (Format::kHasOffsets) append(reader.group_offsets(group, 0));
          }
        }
        if constexpr (Format::kScalesLast) append(reader.scales(0));
      }
    }
  }
}

template <class V, class Step, int Panels>
static void expand_int8(const Slab& slab, std::byte* scratch) {
  with_format(*slab.layout, [&](auto format) { expand_int8_as<V, Step, Panels, decltype(format)>(slab, scratch); });
}

// The quads of a step that make one dot product, whose codes have `Bits` bits: all of them, or a GGUF type's group.
template <int Bits, int Groups = 1, int Group = 0, bool HasStart = false>
struct StepPart {
  static constexpr int kBits = Bits;
  static constexpr int kCount = kQuads / Groups;
  static constexpr int kFirst = Group * kCount;
  static constexpr int kGroup = Group;
  static constexpr bool kHasStart = HasStart;
  static_assert(Bits < 8 || Groups == 1, "8-bit codes may need sum(a), which is only kept for a whole step");
};

// Returns the integer at which a part's dot product starts.
template <class Part>
static WOQ_INLINE int32_t start_of(const Int8Block& block) {
  if constexpr (!Part::kHasStart) return 0;
  return Part::kBits == 8 ? block.centring : block.starts[Part::kGroup];
}

// A step's exact integer dot products, from an ISA's dot product of a quad with four activations. After start(first),
// up to eight add() calls and finish(first), each lane of a `Dot<Bits>` holds `first` plus the product of its unsigned
// codes with a block's signed activations.
template <class V, template <int> class Dot>
struct DotStep {
  // Folding Q3_K's multiples into its codes pays only if 8-bit codes are as fast as narrow ones.
  static constexpr bool kFolds = Dot<4>::kAnyWidth;

  // Reorders a step's quads as they are expanded, for an instruction that wants another layout.
  static WOQ_INLINE void arrange(typename V::Ints* /*quads*/) {}

  // Calls use(row, panel, products) for each row and panel of the tile.
  template <class Part, int Rows, int Panels, class Reader, class Use>
  static WOQ_INLINE void run(const Reader& weights, const Int8Block* blocks, const Use& use) {
    using D = Dot<Part::kBits>;
    typename D::Sum dots[Rows][Panels];
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) dots[r][p] = D::start(start_of<Part>(blocks[r]), blocks[r].centring);
    }
    repeat<Part::kCount>(
        [&](auto quad) WOQ_LAMBDA_INLINE { add<D, Part::kFirst + decltype(quad)::kValue>(dots, weights, blocks); });
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) use(r, p, D::finish(dots[r][p], start_of<Part>(blocks[r])));
    }
  }

  template <class D, Index Quad, int Rows, int Panels, class Reader>
  static WOQ_INLINE void add(typename D::Sum (&dots)[Rows][Panels], const Reader& weights, const Int8Block* blocks) {
    typename D::Codes codes[Panels];
    WOQ_UNROLL for (int p = 0; p < Panels; ++p) codes[p] = D::codes(weights.template quad<Quad>(p));
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) D::add(dots[r][p], codes[p], blocks[r].values + 4 * Quad);
    }
  }

  template <int Rows, int Panels>
  static int64_t peak(Index rounds, std::byte* data) {
    using D = Dot<4>;
    typename D::Sum dots[Rows][Panels] = {};
    for (Index round = 0; round < rounds; ++round) {
      const std::byte* at = data + (round & 1) * kLine;
      repeat<kQuads>([&](auto quad) WOQ_LAMBDA_INLINE {
        add<D, decltype(quad)::kValue>(dots, ExpandedReader<V, Panels>{at}, reinterpret_cast<const Int8Block*>(at));
      });
    }
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p)
          V::store_ints(data + (r * Panels + p) * kLine, D::finish(dots[r][p], 0));
    }
    return 2 * kPanel * kStep * Rows * Panels * rounds;
  }
};

// `TileStep` serves the large-M path, where an ISA may have a better instruction than `DirectStep`'s.
template <class V, class DirectStep, int TileRows, int TilePanels, int SlabSteps, class TileStep = DirectStep>
struct Int8Gemm {
  static constexpr bool kHasRoom = TileRows * TilePanels >= 12;  // whether the ISA has registers for larger tiles
  static constexpr int kDirectRows = kHasRoom ? 8 : 4;
  static constexpr int direct_panels(int rows) { return rows == 1 ? 3 : !kHasRoom ? 1 : rows <= 4 ? 3 : 2; }

  // The tile body for groups of 32. A span is then one step and needs no accumulators of its own, so the totals stay in
  // registers if there are enough.
  template <int Bits, int Rows, int Panels, class Step, class Reader>
  static WOQ_INLINE void tile_of_steps(Reader weights, Index steps, const Int8Block* blocks, Sums sums) {
    constexpr int kHeld = kHasRoom && Rows * Panels <= 12 ? Rows * Panels : 0;
    typename V::Floats totals[Rows * Panels];
    const auto at = [&](int i) WOQ_LAMBDA_INLINE { return sums.data + i / Panels * sums.stride + i % Panels * kPanel; };
    WOQ_UNROLL for (int i = 0; i < kHeld; ++i) totals[i] = V::load(at(i));
    for (; steps > 0; --steps, weights.next_step(), blocks += Rows) {
      weights.begin_span();
      typename V::Floats scales[Panels];
      typename V::Floats zeros[Panels];
      Step::template run<StepPart<Bits>, Rows, Panels>(weights, blocks, [&](int r, int p, auto dots) WOQ_LAMBDA_INLINE {
        if (r == 0) scales[p] = weights.scales(p), zeros[p] = weights.zeros(p);
        const auto offset = zeros[p] * V::splat(blocks[r].zero_term);
        const auto span = V::fma(V::to_floats(dots), V::splat(blocks[r].scale), offset);
        const int i = r * Panels + p;
        if constexpr (kHeld > 0) {
          totals[i] = V::fma(span, scales[p], totals[i]);
        } else {
          V::store(at(i), V::fma(span, scales[p], V::load(at(i))));
        }
      });
    }
    WOQ_UNROLL for (int i = 0; i < kHeld; ++i) V::store(at(i), totals[i]);
  }

  // The tile body for longer groups.
  template <int Bits, int Rows, int Panels, class Step, class Reader>
  static WOQ_INLINE void tile_of_spans(Reader weights, const Slab& slab, const Int8Block* blocks, Sums sums) {
    const Index span_steps = slab.layout->span_steps;
    const auto add_span = [&](int r, int p, typename V::Floats span, typename V::Floats scales) WOQ_LAMBDA_INLINE {
      float* at = sums.data + r * sums.stride + p * kPanel;
      V::store(at, V::fma(span, scales, V::load(at)));
    };
    for (Index left = slab.steps; left > 0; left -= span_steps) {
      weights.begin_span();
      typename V::Floats span[Rows][Panels];
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        const auto zeros = weights.zeros(p);
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) span[r][p] = zeros * V::splat(blocks[r].zero_term);
      }
      for (Index step = smaller(left, span_steps); step > 0; --step, weights.next_step(), blocks += Rows) {
        Step::template run<StepPart<Bits>, Rows, Panels>(
            weights, blocks, [&](int r, int p, auto dots) WOQ_LAMBDA_INLINE {
              span[r][p] = V::fma(V::to_floats(dots), V::splat(blocks[r].scale), span[r][p]);
            });
      }
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        const auto scales = weights.scales(p);
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) add_span(r, p, span[r][p], scales);
      }
    }
  }

  // Adds one group's products to `shared`.
  template <class Format, int Group, class Step, int Rows, int Panels, class Reader>
  static WOQ_INLINE void add_group(const Reader& weights, const Int8Block* blocks,
                                   typename V::Floats (&shared)[Rows][Panels]) {
    using Part = StepPart<Format::kValueBits, Format::kGroups, Group, !Format::kHasOffsets>;
    typename V::Floats scales[Panels];
    Step::template run<Part, Rows, Panels>(weights, blocks, [&](int r, int p, auto dots) WOQ_LAMBDA_INLINE {
      if constexpr (Format::kFolded) {
        shared[r][p] = shared[r][p] - V::to_floats(dots);
      } else {
        if (r == 0) scales[p] = group_factors<Format>(weights, Group, p);
        shared[r][p] = V::fma(V::to_floats(dots), scales[p], shared[r][p]);
      }
    });
    if constexpr (Format::kHasOffsets) {
      WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
        const auto offsets = weights.group_offsets(Group, p);
        WOQ_UNROLL for (int r = 0; r < Rows; ++r) shared[r][p] =
            V::fma(offsets, V::splat(blocks[r].group_sums[Group]), shared[r][p]);
      }
    }
  }

  // The tile body for a GGUF type.
  template <class Format, int Rows, int Panels, class Step, class Reader>
  static WOQ_INLINE void tile_of_blocks(Reader weights, const Slab& slab, const Int8Block* blocks, Sums sums) {
    const Index shared_steps = slab.layout->shared_steps;
    const Index within_span = slab.layout->span_steps - 1;
    const Index steps = slab.steps;
    for (Index first = 0; first < steps; first += shared_steps) {
      if ((first & within_span) == 0) weights.begin_span();
      typename V::Floats shared[Rows][Panels];
      WOQ_UNROLL for (int i = 0; i < Rows * Panels; ++i) shared[i / Panels][i % Panels] = V::splat(0);
      Index left = shared_steps;
      do {
        repeat<Format::kGroups>([&](auto group) WOQ_LAMBDA_INLINE {
          add_group<Format, decltype(group)::kValue, Step>(weights, blocks, shared);
        });
        weights.next_step();
        blocks += Rows;
      } while (--left > 0);
      WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto scale = V::splat(blocks[r - Rows].scale);
        WOQ_UNROLL for (int p = 0; p < Panels; ++p) {
          float* at = sums.data + r * sums.stride + p * kPanel;
          if constexpr (Format::kScalesLast) shared[r][p] = shared[r][p] * weights.scales(p);
          V::store(at, V::fma(shared[r][p], scale, V::load(at)));
        }
      }
    }
  }

  template <class Format, int Rows, int Panels, class Step = DirectStep, class Reader>
  static void tile(Reader weights, const Slab& slab, const std::byte* activations, Sums sums) {
    const Int8Block* blocks = reinterpret_cast<const Int8Block*>(activations) + slab.first_step * Rows;
    if constexpr (Format::kInBlocks) {
      tile_of_blocks<Format, Rows, Panels, Step>(weights, slab, blocks, sums);
    } else if (slab.layout->span_steps == 1) {
      tile_of_steps<Format::kBits, Rows, Panels, Step>(weights, slab.steps, blocks, sums);
    } else {
      tile_of_spans<Format::kBits, Rows, Panels, Step>(weights, slab, blocks, sums);
    }
  }

  static void multiply(const Slab& slab, const std::byte* scratch, Tile activations, Sums sums) {
    with_rows<TileRows>(activations.rows, [&](auto rows) {
      constexpr int kRows = decltype(rows)::kValue;
      if (slab.layout->format != nullptr) {
        return with_coding(slab.layout->format->coding, [&](auto format) {
          using Format = ExpandedFormat<decltype(format), TileStep>;
          tile<Format, kRows, TilePanels, TileStep>(ExpandedBlockReader<V, Format, TilePanels>{{scratch}}, slab,
                                                    activations.blocks, sums);
        });
      }
      const auto run = [&](auto weights) {
        slab.layout->bits == 8 ? tile<Width<8>, kRows, TilePanels, TileStep>(weights, slab, activations.blocks, sums)
                               : tile<Width<4>, kRows, TilePanels, TileStep>(weights, slab, activations.blocks, sums);
      };
      // Symmetric weights all have the same zero point, so its product is computed once for all the panels.
      slab.layout->has_zeros ? run(ExpandedReader<V, TilePanels>{scratch})
                             : run(ExpandedReader<V, TilePanels, (TilePanels > 1)>{scratch});
    });
  }

  static constexpr GemmKernel kKernel = {
      .block_bytes = sizeof(Int8Block),
      .prepare = prepare_int8<V>,
      .direct_limit = 8,
      .direct_rows = kDirectRows,
      .direct = run_direct<V, Int8Gemm>,
      .tile_rows = TileRows,
      .tile_panels = TilePanels,
      .slab_steps = SlabSteps,
      .scratch_bytes = (kQuads + 2 * kMaxGroups) * kLine * TilePanels * round_up(SlabSteps, kMaxSpanSteps),
      .expand = expand_int8<V, TileStep, TilePanels>,
      .multiply = multiply,
      .peak = TileStep::template peak<TileRows, TilePanels>,
      .block_rows = kHasRoom ? 256 : kBlockRows};
};

}  // namespace woq
