// Rounds activations to the int8 blocks that gemm_int8.h multiplies.
#pragma once

#include "cpu/panel_reader.h"

namespace woq {

// One step of one row. `Bytes` may leave room for an ISA to widen the values.
template <Index Bytes>
struct Int8BlockOf {
  int8_t values[Bytes];
  float scale;       // d
  int32_t centring;  // -128 * sum(a): what subtracting 128 from every code adds to a dot product
  union {
    float zero_term;               // -t, in a span's first block. For sym it is -zero * t
    int32_t starts[kMaxGroups];    // for a GGUF type with a zero: each group's -zero * sum(a)
    float group_sums[kMaxGroups];  // for a GGUF type with offsets: each group's sum(a)
  };
};
using Int8Block = Int8BlockOf<kStep>;

// Pointers to where the fields of one block of activations are stored.
struct Int8Place {
  int8_t* values;
  float *scale, *zero_term;
  int32_t* centring = nullptr;
};

// Rounds one row of activations to int8 blocks. `place(step)` returns the Int8Place for a step's block.
template <class V, class Place>
static WOQ_INLINE void round_to_int8(const Layout& layout, const float* x, const Place& place) {
  const auto known_zero = static_cast<float>(layout.has_zeros ? 1 : 1 << (layout.bits - 1));
  const auto limit = static_cast<float>(layout.int8_limit);
  for (Index first = 0; first < layout.steps; first += layout.span_steps) {
    float total = 0;
    for (Index step = first; step < smaller(first + layout.span_steps, layout.steps); ++step) {
      float padded[kStep];
      const float* inputs = step_inputs(x, step, layout.k, padded);
      const float largest = V::largest_magnitude(inputs, kStep);
      const float scale = largest / limit;  // NaN and infinity reach the output through this
      const Int8Place to = place(step);
      int32_t sum = 0;
      if (largest >= kTinyBlock && bits_of(largest) < kInfinityBits) {
        const HalfSums sums = V::store_int8(inputs, limit / largest, to.values);
        sum = sums.first + sums.second;
      } else {
        std::memset(to.values, 0, kStep);
      }
      *to.scale = scale;
      if (to.centring != nullptr) *to.centring = -128 * sum;
      total += scale * static_cast<float>(sum);
    }
    *place(first).zero_term = -total * known_zero;
  }
}

// Returns -zero * sum(a) for half a step as two 16-bit words: for the first two values of each quad, and the last two.
static WOQ_INLINE int32_t start_in_words(const int8_t* values, int zero) {
  int sums[2] = {};
  WOQ_UNROLL for (int i = 0; i < kStep / 2; ++i) sums[i / 2 % 2] -= values[i];
  return static_cast<int32_t>(static_cast<uint16_t>(zero * sums[0]) | static_cast<uint32_t>(zero * sums[1]) << 16);
}

// Rounds one row of activations for a GGUF type, to blocks that are `stride` apart. An ISA that sums values of up to
// `WordBits` bits in 16-bit words gets their starts in that form.
template <class V, int WordBits, class Block>
static void round_for_blocks(const Layout& layout, const float* x, Block* block, Index stride) {
  const CodingTraits coding = traits_of(layout.format->coding);
  const int zero = zero_of(coding);
  const Index shared_steps = layout.shared_steps;
  const auto limit = static_cast<float>(layout.int8_limit);
  for (Index left = layout.steps; left > 0; left -= shared_steps) {
    const float largest = V::largest_magnitude(x, shared_steps * kStep);
    const bool in_range = largest >= kTinyBlock && bits_of(largest) < kInfinityBits;
    const float scale = largest / limit;
    const float factor = limit / largest;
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
      if (coding.has_offsets) {
        block->group_sums[0] = static_cast<float>(first);
        block->group_sums[1] = static_cast<float>(sums.second);
      } else if (coding.value_bits <= WordBits) {
        block->starts[0] = start_in_words(block->values, zero);
        block->starts[1] = start_in_words(block->values + kStep / 2, zero);
      } else {
        block->starts[0] = -zero * first;
        block->starts[1] = -zero * sums.second;
      }
    }
  }
}

template <class V, int WordBits = 0, class Block = Int8Block>
static void prepare_int8(const Layout& layout, const float* x, Index stride, Index rows, std::byte* out) {
  auto* blocks = reinterpret_cast<Block*>(out);
  for (Index row = 0; row < rows; ++row) {
    if (layout.format != nullptr) {
      round_for_blocks<V, WordBits>(layout, x + row * stride, blocks + row, rows);
      continue;
    }
    round_to_int8<V>(layout, x + row * stride, [&](Index step) {
      Block& block = blocks[step * rows + row];
      return Int8Place{block.values, &block.scale, &block.zero_term, &block.centring};
    });
  }
}

}  // namespace woq
