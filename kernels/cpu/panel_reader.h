// Code that the GEMM kernels share for reading the packed layout with vectors.
//
// `V` is a struct of one ISA's vector types and operations; vec_avx2.h documents it. Each V lives in an anonymous
// namespace, so everything instantiated with it stays private to one ISA's file.
#pragma once

#include "base/cpu_features.h"
#include "cpu/kernel.h"
#include "pack/bit_stream.h"

namespace woq {

// Decoding is bound by memory, and the hardware prefetcher stops at every page. These are how far ahead a reader
// prefetches: as a rule, and on a CPU that prefers one stream. Both are the best on Zen 5. On Zen 3 it matters little.
constexpr Index kPrefetchBytes = 3072;
constexpr Index kOneStreamPrefetchBytes = 8192;

// The address may be past the end of the data, where pointer arithmetic is undefined, so this uses integers.
static WOQ_INLINE const void* ahead_of(const void* from, Index bytes) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes);  // NOLINT(*-no-int-to-ptr)
}

// A cursor into `Panels` neighbouring panels. To read a span, call begin_span(), then next_step() after each step.
// The tiled path doesn't prefetch here, but in ops/matmul.cpp.
template <class V, class Format, int Panels, bool Prefetches = true>
class PanelReader {
  static constexpr int kBits = Format::kBits;

 public:
  PanelReader(const Slab& slab, Index panel, Index ahead = kPrefetchBytes)
      : at_(slab.first_panel + panel * slab.layout->panel_bytes +
            slab.first_step / slab.layout->span_steps * slab.layout->span_bytes),
        end_(slab.first_panel + (panel + 1) * slab.layout->panel_bytes),
        ahead_(ahead),
        panel_bytes_(slab.layout->panel_bytes),
        header_bytes_(slab.layout->header_bytes),
        scale_type_(slab.layout->scale_type),
        has_zeros_(slab.layout->has_zeros) {
    if constexpr (Format::kInBlocks) format_ = *slab.layout->format;
    if constexpr (Format::kHasTable) {
      uint8_t values[kTableEntries];
      for (int i = 0; i < kTableEntries; ++i) values[i] = static_cast<uint8_t>(format_.table[i] + Format::kZero);
      table_ = V::load_table(values);
    }
  }

  WOQ_INLINE void begin_span() {
    header_ = at_;
    at_ += header_bytes_;
    prefetch(header_);
    if constexpr (Format::kInBlocks) {
      for (Index line = kLine; line < header_bytes_; line += kLine) prefetch(header_ + line);
      first_bit_ = 0;
    }
  }

  WOQ_INLINE void next_step() {
    WOQ_UNROLL for (Index line = 0; line < kBits; ++line) prefetch(at_ + line * kLine);
    at_ += kBits * kLine;
    if constexpr (Format::kInBlocks) first_bit_ += Format::kGroups * Format::kFactors * format_.multiple_bits;
  }

  [[nodiscard]] WOQ_INLINE typename V::Floats scales(Index panel) const {
    const std::byte* from = header_ + panel * panel_bytes_;
    if (scale_type_ == FloatType::kBf16) return V::load_bf16(from);
    return scale_type_ == FloatType::kFp16 ? V::load_fp16(from) : V::load(from);
  }

  [[nodiscard]] WOQ_INLINE typename V::Floats zeros(Index panel) const {
    if (!has_zeros_) return V::splat(static_cast<float>(1 << (kBits - 1)));
    return V::load_u8(header_ + panel * panel_bytes_ + header_bytes_ - kPanel);
  }

  // Returns what multiplies the `zero_term` of int8 activations.
  [[nodiscard]] WOQ_INLINE typename V::Floats zero_factors(Index panel) const {
    return has_zeros_ ? zeros(panel) : V::splat(1);
  }

  // These four are for a GGUF type. They take a group of the current step, or of the one `step` steps from it.
  [[nodiscard]] WOQ_INLINE typename V::Floats block_scales(Index panel) const {
    return Format::kGain == 1 ? scales(panel) : scales(panel) * V::splat(format_.unit);
  }

  [[nodiscard]] WOQ_INLINE typename V::Ints multiples(Index group, Index panel) const {
    if (Format::kGroups == 1 && format_.multiple_bits == 0) return V::splat_int(1);
    const auto field = fields(group, 0, panel);
    static_assert(Format::kGain <= 2);
    return (Format::kGain == 1 ? field : field + field) + V::splat_int(Format::kBias);
  }

  [[nodiscard]] WOQ_INLINE typename V::Floats group_scales(Index group, Index panel) const {
    return V::to_floats(multiples(group, panel)) * block_scales(panel);
  }

  [[nodiscard]] WOQ_INLINE typename V::Floats group_offsets(Index step, Index group, Index panel) const {
    const auto offsets = V::load_fp16(header_ + panel * panel_bytes_ + kHalfLine);
    if (Format::kGroups == 1 && format_.multiple_bits == 0) return offsets;
    return (V::splat(0) - V::to_floats(fields(step * Format::kGroups + group, 1, panel))) * offsets;
  }

  template <int Q>
  [[nodiscard]] WOQ_INLINE typename V::Ints quad(Index panel) const {
    const auto codes = unpack_quad<kBits, Q>(
        [&](Index line) WOQ_LAMBDA_INLINE { return V::load_ints(at_ + panel * panel_bytes_ + line * kLine); });
    if constexpr (Format::kHasTable) return V::look_up(table_, codes);
    return codes;
  }

 private:
  [[nodiscard]] WOQ_INLINE typename V::Ints fields(Index group, int factor, Index panel) const {
    const size_t bit = first_bit_ + static_cast<size_t>((group * Format::kFactors + factor) * format_.multiple_bits);
    const std::byte* line = header_ + panel * panel_bytes_ + Format::kFactors * kHalfLine + bit / 32 * kLine;
    return V::shift_right(V::load_ints(line), static_cast<int>(bit % 32)) & ((1U << format_.multiple_bits) - 1);
  }

  WOQ_INLINE void prefetch(const std::byte* from) const {
    if constexpr (Prefetches) {
      // Near its end, a panel prefetches the panel that is read next in its place, since its neighbour is already read.
      const Index ahead = ahead_ + (end_ - at_ <= ahead_ ? (Panels - 1) * panel_bytes_ : 0);
      WOQ_UNROLL for (Index panel = 0; panel < Panels; ++panel) {
        WOQ_PREFETCH(ahead_of(from, panel * panel_bytes_ + ahead));
      }
    }
  }

  const std::byte* at_;
  const std::byte* end_;
  const std::byte* header_ = nullptr;
  Index ahead_;
  Index panel_bytes_;
  Index header_bytes_;
  FloatType scale_type_;
  bool has_zeros_;
  BlockFormat format_ = {};
  typename V::Table table_ = {};
  size_t first_bit_ = 0;  // where the current step's multiples begin among an output's
};

// Calls body(Constant<rows>), which turns a run-time row count from 1 to Most into a compile-time constant.
template <int Most, class Body>
static WOQ_INLINE void with_rows(Index rows, const Body& body) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, body);
  }
  body(Constant<Most>{});
}

// Returns the 32 inputs of one step of a row of k. A short last step is copied to `padded`, with zeros after it.
static WOQ_INLINE const float* step_inputs(const float* row, Index step, Index k, float* padded) {
  const Index left = k - step * kStep;
  if (left >= kStep) return row + step * kStep;
  std::memset(padded, 0, kStep * sizeof(float));
  std::memcpy(padded, row + step * kStep, static_cast<size_t>(left) * sizeof(float));
  return padded;
}

// Runs the direct path with any tile body, `Gemm::tile<Format, Rows, Panels>(reader, slab, blocks, sums)`. It takes
// `Gemm::direct_panels(rows)` panels at once, for independent chains of additions and for more reads in flight. A body
// that is bound by memory takes one at a time on a CPU that reads faster so.
template <class V, class Gemm, class Format>
static void run_direct_as(const Slab& slab, Tile tile, Sums sums) {
  with_rows<Gemm::kDirectRows>(tile.rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::kValue;
    constexpr int kPanels = smaller(Gemm::direct_panels(kRows), Format::kInBlocks && kRows > 1 ? 2 : 3);
    const bool in_one_stream = Gemm::kIsBoundByMemory && cpu_prefers_one_stream();
    Index panel = 0;
    const auto run = [&](auto panels, Index ahead) WOQ_LAMBDA_INLINE {
      constexpr int kCount = decltype(panels)::kValue;
      for (; panel + kCount <= slab.panels; panel += kCount) {
        Gemm::template tile<Format, kRows, kCount>(PanelReader<V, Format, kCount>(slab, panel, ahead), slab,
                                                   tile.blocks, {sums.data + panel * kPanel, sums.stride});
      }
    };
    if (kPanels > 1 && !in_one_stream) run(Constant<kPanels>{}, kPrefetchBytes);
    run(Constant<1>{}, in_one_stream ? kOneStreamPrefetchBytes : kPrefetchBytes);
  });
}

template <class V, class Gemm>
static void run_direct(const Slab& slab, Tile tile, Sums sums) {
  with_format(*slab.layout, [&](auto format) { run_direct_as<V, Gemm, decltype(format)>(slab, tile, sums); });
}

}  // namespace woq
