// AMX multiplies 32 rows by two panels: tiles 0 to 3 hold the sums, 4 and 5 the activations, 6 and 7 the weights.
// A tile of fewer rows computes some from the bytes that follow its own, and drops them.
#include "cpu/dot_avx512_vnni.h"
#include "cpu/gemm_bf16.h"

namespace woq {
namespace {

constexpr Index kTileRows = 32;
constexpr Index kPanels = 2;
constexpr Index kLines = kPanels * kLine;
static_assert(kPanels == kBf16Panels);

// The configuration is loaded for each call, since oneDNN loads its own on the same threads.
class Tiles {
 public:
  explicit Tiles(int activation_bytes) {
    alignas(64) uint8_t config[64] = {1};  // palette 1; row bytes from 16, rows from 48
    for (int tile = 0; tile < 8; ++tile) {
      config[16 + 2 * tile] = static_cast<uint8_t>(tile == 4 || tile == 5 ? activation_bytes : 64);
      config[48 + tile] = static_cast<uint8_t>(tile >= 6 ? activation_bytes / 4 : 16);
    }
    WOQ_MEMORY_BARRIER(config);
    _tile_loadconfig(config);
    WOQ_MEMORY_BARRIER(config);
  }
  Tiles(const Tiles&) = delete;
  Tiles& operator=(const Tiles&) = delete;
  ~Tiles() { _tile_release(); }

  static WOQ_INLINE void clear() {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  static WOQ_INLINE void load(const std::byte* activations, Index stride, const std::byte* weights) {
    _tile_loadd(4, activations, stride);
    _tile_loadd(6, weights, kLines);
    _tile_loadd(7, weights + kLine, kLines);
    _tile_loadd(5, activations + 16 * stride, stride);
  }

  static WOQ_INLINE void multiply_int8() {
    _tile_dpbsud(0, 4, 6);
    _tile_dpbsud(1, 4, 7);
    _tile_dpbsud(2, 5, 6);
    _tile_dpbsud(3, 5, 7);
  }

  static WOQ_INLINE void multiply_bf16() {
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }

  // To [32 rows][2 panels] lines.
  static WOQ_INLINE void store(std::byte* to) {
    WOQ_MEMORY_BARRIER(to);
    _tile_stored(0, to, kLines);
    _tile_stored(1, to + kLine, kLines);
    _tile_stored(2, to + 16 * kLines, kLines);
    _tile_stored(3, to + 16 * kLines + kLine, kLines);
    WOQ_MEMORY_BARRIER(to);
  }
};

// sums += span * scales
void add_span(const std::byte* span, const std::byte* scales, Index rows, Sums sums) {
  for (Index r = 0; r < rows; ++r) {
    WOQ_UNROLL for (Index p = 0; p < kPanels; ++p) {
      float* at = sums.data + r * sums.stride + p * kPanel;
      const Avx512::Floats value = Avx512::load(span + r * kLines + p * kLine);
      Avx512::store(at, Avx512::fma(value, Avx512::load(scales + p * kLine), Avx512::load(at)));
    }
  }
}

// Activations have a scale for each step, so the integer sums leave the tiles after each one.
void multiply_int8(const Slab& slab, const std::byte* weights, Tile tile, Sums sums) {
  const Tiles tiles(kStep);
  alignas(64) std::byte dots[kTileRows * kLines];
  alignas(64) std::byte span[kTileRows * kLines];
  const Int8Block* blocks = reinterpret_cast<const Int8Block*>(tile.blocks) + slab.first_step * tile.rows;
  for (Index left = slab.steps; left > 0; left -= slab.layout->span_steps) {
    const std::byte* header = weights;
    weights += 2 * kLines;
    for (Index step = 0; step < smaller(left, slab.layout->span_steps); ++step) {
      Tiles::clear();
      Tiles::load(reinterpret_cast<const std::byte*>(blocks), sizeof(Int8Block), weights);
      Tiles::multiply_int8();
      Tiles::store(dots);
      for (Index r = 0; r < tile.rows; ++r) {
        WOQ_UNROLL for (Index p = 0; p < kPanels; ++p) {
          const Index at = r * kLines + p * kLine;
          const Avx512::Floats so_far =
              step == 0 ? Avx512::load(header + kLines + p * kLine) * Avx512::splat(blocks[r].zero_term)
                        : Avx512::load(span + at);
          const Avx512::Floats dot = Avx512::to_floats(Avx512::load_ints(dots + at));
          Avx512::store(span + at, Avx512::fma(dot, Avx512::splat(blocks[r].scale), so_far));
        }
      }
      weights += kQuads * kLines;
      blocks += tile.rows;
    }
    add_span(span, header, tile.rows, sums);
  }
}

void multiply_bf16(const Slab& slab, const std::byte* weights, Tile tile, Sums sums) {
  const Tiles tiles(kLine);
  alignas(64) std::byte span[kTileRows * kLines];
  const std::byte* blocks = tile.blocks + slab.first_step * tile.rows * kLine;
  for (Index left = slab.steps; left > 0; left -= slab.layout->span_steps) {
    const std::byte* scales = weights;
    weights += kLines;
    Tiles::clear();
    for (Index step = smaller(left, slab.layout->span_steps); step > 0; --step) {
      Tiles::load(blocks, kLine, weights);
      Tiles::multiply_bf16();
      weights += kPairs * kLines;
      blocks += tile.rows * kLine;
    }
    Tiles::store(span);
    add_span(span, scales, tile.rows, sums);
  }
}

template <bool Int8>
int64_t peak(Index rounds, std::byte* data) {
  const Tiles tiles(kLine);
  Tiles::load(data, kLine, data);
  for (Index round = 0; round < rounds; ++round) Int8 ? Tiles::multiply_int8() : Tiles::multiply_bf16();
  return 2 * kTileRows * kPanels * kPanel * (Int8 ? 64 : 32) * rounds;
}

// Below 16 rows VNNI is the faster, and its integer sums are the same.
constexpr GemmKernel kInt8 = {.block_bytes = sizeof(Int8Block),
                              .prepare = prepare_int8<Avx512>,
                              .direct_limit = 15,
                              .direct_rows = VnniGemm::kDirectRows,
                              .direct = run_direct<Avx512, VnniGemm>,
                              .tile_rows = kTileRows,
                              .tile_panels = kPanels,
                              .slab_steps = 16,
                              .scratch_bytes = (kQuads + 2) * kLines * 16,
                              .expand = expand_int8<Avx512, VnniStep, kPanels>,
                              .multiply = multiply_int8,
                              .peak = peak<true>};
constexpr GemmKernel kBf16 = bf16_kernel(kTileRows, multiply_bf16, peak<false>);

}  // namespace

extern const Kernels kAmxKernels = {.int8 = &kInt8, .bf16 = &kBf16};

}  // namespace woq
