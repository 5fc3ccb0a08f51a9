// AMX multiplies 32 rows by two panels at once. With fewer rows it still computes 32, and drops the extra results.
#include "cpu/dot_avx512_vnni.h"
#include "cpu/gemm_bf16.h"

namespace woq {

extern const GemmKernel kVnniInt8;

namespace {

constexpr Index kPanels = 2;
constexpr Index kLines = kPanels * kLine;
constexpr Index kTileRows = 32;
constexpr Index kSlabSteps = 16;
static_assert(kPanels == kBf16Panels);

// Tiles 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights. oneDNN loads its own configuration on the same
// threads, so this one is loaded before each run of products and released afterwards.
template <int ActivationBytes>
void configure() {
  alignas(64) uint8_t config[64] = {1};  // palette 1; row bytes from 16, rows from 48
  for (int tile = 0; tile < 8; ++tile) {
    config[16 + 2 * tile] = static_cast<uint8_t>(tile == 4 || tile == 5 ? ActivationBytes : 64);
    config[48 + tile] = static_cast<uint8_t>(tile >= 6 ? ActivationBytes / 4 : 16);
  }
  WOQ_MEMORY_BARRIER(config);
  _tile_loadconfig(config);
  WOQ_MEMORY_BARRIER(config);
}

void release() { _tile_release(); }

WOQ_INLINE void clear_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

WOQ_INLINE void load_operands(const void* activations, Index stride, const std::byte* weights) {
  _tile_loadd(6, weights, kLines);
  _tile_loadd(4, activations, stride);
  _tile_loadd(7, weights + kLine, kLines);
  _tile_loadd(5, static_cast<const std::byte*>(activations) + 16 * stride, stride);
}

WOQ_INLINE void add_bf16_products() {
  _tile_dpbf16ps(0, 4, 6);
  _tile_dpbf16ps(1, 4, 7);
  _tile_dpbf16ps(2, 5, 6);
  _tile_dpbf16ps(3, 5, 7);
}

WOQ_INLINE void add_int8_products() {
  _tile_dpbsud(0, 4, 6);
  _tile_dpbsud(1, 4, 7);
  _tile_dpbsud(2, 5, 6);
  _tile_dpbsud(3, 5, 7);
}

// Stores the four tiles of sums as [32 rows][2 panels] lines.
WOQ_INLINE void store_sums(std::byte* to) {
  WOQ_MEMORY_BARRIER(to);
  _tile_stored(0, to, kLines);
  _tile_stored(1, to + kLine, kLines);
  _tile_stored(2, to + 16 * kLines, kLines);
  _tile_stored(3, to + 16 * kLines + kLine, kLines);
  WOQ_MEMORY_BARRIER(to);
}

void multiply_bf16(const Slab& slab, const std::byte* weights, Tile tile, Sums sums) {
  alignas(64) std::byte span[kTileRows * kLines];
  const std::byte* blocks = tile.blocks + slab.first_step * tile.rows * kLine;
  for (Index left = slab.steps; left > 0; left -= slab.layout->span_steps) {
    const std::byte* scales = weights;
    weights += kLines;
    clear_sums();
    for (Index step = smaller(left, slab.layout->span_steps); step > 0; --step) {
      load_operands(blocks, kLine, weights);
      add_bf16_products();
      weights += kPairs * kLines;
      blocks += tile.rows * kLine;
    }
    store_sums(span);
    for (Index r = 0; r < tile.rows; ++r) {
      WOQ_UNROLL for (Index p = 0; p < kPanels; ++p) {
        float* at = sums.data + r * sums.stride + p * kPanel;
        const Avx512::Floats value = Avx512::load(span + r * kLines + p * kLine);
        Avx512::store(at, Avx512::fma(value, Avx512::load(scales + p * kLine), Avx512::load(at)));
      }
    }
  }
}

// One step of a tile's int8 activations. A tile takes 50% longer to load if its rows straddle cache lines.
struct alignas(kLine) StepBlocks {
  int8_t values[kTileRows][kStep];
  float scales[kTileRows], zero_terms[kTileRows];
};

void prepare_steps(const Layout& layout, const float* x, Index stride, Index rows, std::byte* out) {
  auto* steps = reinterpret_cast<StepBlocks*>(out);
  if (rows < kTileRows) std::memset(out, 0, layout.steps * sizeof(StepBlocks));  // stray denormals would be slow
  for (Index row = 0; row < rows; ++row) {
    round_to_int8<Avx512>(layout, x + row * stride, [&](Index step) {
      return Int8Place{steps[step].values[row], &steps[step].scales[row], &steps[step].zero_terms[row]};
    });
  }
}

// Activations have a scale for each step, so the integer sums leave the tiles after every step, and the vector units
// scale them as Int8Gemm::tile does. That bounds the speed. So the three stages (multiply, store, scale) are pipelined
// over three steps.
class Int8Pipeline {
 public:
  Int8Pipeline(const Slab& slab, const std::byte* scratch, Tile tile, Sums sums)
      : blocks_(reinterpret_cast<const StepBlocks*>(tile.blocks) + slab.first_step),
        scratch_(scratch),
        weights_(scratch),
        steps_(slab.steps),
        span_steps_(slab.layout->span_steps),
        sums_(sums) {}

  void run() {
    for (Index step = 0; step < 2; ++step) advance(step, [](Index /*first_row*/) {});
    const std::byte* header = scratch_;
    for (Index first = 0; first < steps_; first += span_steps_, header += (2 + span_steps_ * kQuads) * kLines) {
      const Index last = smaller(first + span_steps_, steps_) - 1;
      if (first == last) {
        finish<true, true>(first, header);
        continue;
      }
      finish<true, false>(first, header);
      for (Index step = first + 1; step < last; ++step) finish<false, false>(step, header);
      finish<false, true>(last, header);
    }
  }

 private:
  static constexpr Index kQuarter = kTileRows / 4;

  // Multiplies one step, stores the one before it, and calls scale(first_row) for each quarter of the rows.
  template <class Scale>
  WOQ_INLINE void advance(Index step, const Scale& scale) {
    const bool multiplies = step < steps_;
    const bool stores = step > 0 && step <= steps_;
    std::byte* to = dots_[(step + 1) % 2];
    if (multiplies) {
      if (left_in_span_-- == 0) weights_ += 2 * kLines, left_in_span_ = span_steps_ - 1;
      load_operands(blocks_[step].values, kStep, weights_);
      weights_ += kQuads * kLines;
    }
// This is a macro because the intrinsics take tile numbers only as literals.
#define WOQ_QUARTER(sums, activations, weights, offset)     \
  WOQ_MEMORY_BARRIER(to);                                   \
  if (stores) _tile_stored(sums, to + (offset), kLines);    \
  if (multiplies) _tile_zero(sums);                         \
  if (multiplies) _tile_dpbsud(sums, activations, weights); \
  scale((sums) * kQuarter)
    WOQ_QUARTER(0, 4, 6, 0);
    WOQ_QUARTER(1, 4, 7, kLine);
    WOQ_QUARTER(2, 5, 6, 16 * kLines);
    WOQ_QUARTER(3, 5, 7, 16 * kLines + kLine);
#undef WOQ_QUARTER
    WOQ_MEMORY_BARRIER(to);
  }

  template <bool StartsSpan, bool EndsSpan>
  WOQ_INLINE void finish(Index step, const std::byte* header) {
    const StepBlocks& blocks = blocks_[step];
    const std::byte* dots = dots_[step % 2];
    const Sums sums = sums_;
    advance(step + 2, [&](Index first_row) WOQ_LAMBDA_INLINE {
      const Avx512::Floats scales[] = {Avx512::load(header), Avx512::load(header + kLine)};
      const Avx512::Floats zeros[] = {Avx512::load(header + kLines), Avx512::load(header + kLines + kLine)};
      WOQ_UNROLL for (Index r = first_row; r < first_row + kQuarter; ++r) {
        const auto scale = Avx512::splat(blocks.scales[r]);
        const auto zero_term = Avx512::splat(StartsSpan ? blocks.zero_terms[r] : 0);
        WOQ_UNROLL for (Index p = 0; p < kPanels; ++p) {
          const Index at = r * kLines + p * kLine;
          const auto so_far = StartsSpan ? zeros[p] * zero_term : Avx512::load(spans_ + at);
          const auto span = Avx512::fma(Avx512::to_floats(Avx512::load_ints(dots + at)), scale, so_far);
          if constexpr (EndsSpan) {
            float* total = sums.data + r * sums.stride + p * kPanel;
            Avx512::store(total, Avx512::fma(span, scales[p], Avx512::load(total)));
          } else {
            Avx512::store(spans_ + at, span);
          }
        }
      }
    });
  }

  alignas(kLine) std::byte dots_[2][kTileRows * kLines];
  alignas(kLine) std::byte spans_[kTileRows * kLines];
  const StepBlocks* blocks_;
  const std::byte *scratch_, *weights_;
  Index steps_, span_steps_, left_in_span_ = 0;
  Sums sums_;
};

void multiply_int8(const Slab& slab, const std::byte* scratch, Tile tile, Sums sums) {
  Int8Pipeline(slab, scratch, tile, sums).run();
}

template <bool Int8>
int64_t peak(Index rounds, std::byte* data) {
  configure<kLine>();
  load_operands(data, kLine, data);
  for (Index round = 0; round < rounds; ++round) Int8 ? add_int8_products() : add_bf16_products();
  release();
  return 2 * kTileRows * kPanels * kPanel * (Int8 ? 64 : 32) * rounds;
}

constexpr GemmKernel kInt8 = {.block_bytes = sizeof(StepBlocks) / kTileRows,
                              .prepare = prepare_steps,
                              .direct_limit = 0,
                              .direct_rows = 0,
                              .direct = nullptr,
                              .tile_rows = kTileRows,
                              .tile_panels = kPanels,
                              .slab_steps = kSlabSteps,
                              .scratch_bytes = (kQuads + 2) * kLines * kSlabSteps,
                              .expand = expand_int8<Avx512, VnniStep, kPanels>,
                              .multiply = multiply_int8,
                              .peak = peak<true>,
                              .block_rows = 256,
                              .before = configure<kStep>,
                              .after = release,
                              .least_rows = 3 * kTileRows,
                              .for_fewer_rows = &kVnniInt8,
                              .for_blocks = &kVnniInt8};

constexpr GemmKernel kBf16 = [] {
  GemmKernel kernel = bf16_kernel(kTileRows, multiply_bf16, peak<false>);
  kernel.before = configure<kLine>;
  kernel.after = release;
  return kernel;
}();

}  // namespace

extern const Kernels kAmxKernels = {.int8 = &kInt8, .bf16 = &kBf16};

}  // namespace woq
