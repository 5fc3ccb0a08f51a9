// Stands in for <immintrin.h> under WOQ_MODEL_ISAS, so that the kernels' own source runs on a CPU with AVX2 alone.
// SIMDe models most instructions. The rest are written here from Intel's descriptions of them.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstdint>
#include <cstring>

namespace model {

// Converts the first sizeof(Out) / sizeof(To) lanes.
template <class Out, class To, class From, class In, class Convert>
static inline Out each_lane(In in, Convert convert) {
  From from[sizeof(In) / sizeof(From)];
  To to[sizeof(Out) / sizeof(To)];
  std::memcpy(from, &in, sizeof in);
  for (size_t i = 0; i < sizeof to / sizeof *to; ++i) to[i] = convert(from[i]);
  Out out;
  std::memcpy(&out, to, sizeof out);
  return out;
}

}  // namespace model

#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtph_ps
#define _mm512_cvtepu8_epi32(a) model::each_lane<__m512i, int32_t, uint8_t>(a, [](uint8_t x) { return x; })
#define _mm512_cvtepu16_epi32(a) model::each_lane<__m512i, int32_t, uint16_t>(a, [](uint16_t x) { return x; })
#define _mm512_cvtepi32_ps(a) model::each_lane<__m512, float, int32_t>(a, [](int32_t x) { return float(x); })
#define _mm512_cvtph_ps(a) model::each_lane<__m512, float, uint16_t>(a, [](uint16_t x) { return _cvtsh_ss(x); })

namespace model {

// AMX: eight tiles of up to 16 rows of 64 bytes, whose shapes come from the loaded configuration.
struct Tile {
  int rows, row_bytes;
  uint8_t data[16][64];
};
static thread_local Tile tiles[8];

static inline Tile& configured(int index) {
  if (tiles[index].rows == 0) __builtin_trap();
  return tiles[index];
}

static inline void load_config(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  if (bytes[0] != 1) __builtin_trap();
  for (int i = 0; i < 8; ++i) tiles[i] = {bytes[48 + i], bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, {}};
}

static inline void load_tile(Tile& tile, const void* from, long stride) {
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(tile.data[r], static_cast<const char*>(from) + r * stride, tile.row_bytes);
}

static inline void store_tile(const Tile& tile, void* to, long stride) {
  for (int r = 0; r < tile.rows; ++r) std::memcpy(static_cast<char*>(to) + r * stride, tile.data[r], tile.row_bytes);
}

// c[m][n] += dot(a[m][k], b[k][n]) over k, where every element is four bytes.
template <class Sum, class Dot>
static inline void multiply_tiles(Tile& c, const Tile& a, const Tile& b, Dot dot) {
  if (a.rows != c.rows || b.row_bytes != c.row_bytes || a.row_bytes != 4 * b.rows) __builtin_trap();
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes; n += 4) {
      Sum sum;
      std::memcpy(&sum, &c.data[m][n], 4);
      for (int k = 0; k < b.rows; ++k) sum += dot(&a.data[m][4 * k], &b.data[k][n]);
      std::memcpy(&c.data[m][n], &sum, 4);
    }
  }
}

static inline int32_t dot_signed_unsigned(const uint8_t* a, const uint8_t* b) {
  return int8_t(a[0]) * b[0] + int8_t(a[1]) * b[1] + int8_t(a[2]) * b[2] + int8_t(a[3]) * b[3];
}

static inline float dot_bf16(const uint8_t* a, const uint8_t* b) {
  const auto value = [](const uint8_t* half) {
    return __builtin_bit_cast(float, uint32_t(half[0]) << 16 | uint32_t(half[1]) << 24);
  };
  return value(a) * value(b) + value(a + 2) * value(b + 2);
}

}  // namespace model

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _tile_loadconfig model::load_config
#define _tile_release() std::memset(model::tiles, 0, sizeof model::tiles)
#define _tile_zero(t) std::memset(model::configured(t).data, 0, 1024)
#define _tile_loadd(t, from, stride) model::load_tile(model::configured(t), from, stride)
#define _tile_stored(t, to, stride) model::store_tile(model::configured(t), to, stride)
#define _tile_dpbsud(c, a, b) \
  model::multiply_tiles<int32_t>(model::configured(c), model::tiles[a], model::tiles[b], model::dot_signed_unsigned)
#define _tile_dpbf16ps(c, a, b) \
  model::multiply_tiles<float>(model::configured(c), model::tiles[a], model::tiles[b], model::dot_bf16)
