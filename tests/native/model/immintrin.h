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

#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtph_ps
#define _mm512_cvtepu8_epi32(a) model::each_lane<__m512i, int32_t, uint8_t>(a, [](uint8_t x) { return x; })
#define _mm512_cvtepu16_epi32(a) model::each_lane<__m512i, int32_t, uint16_t>(a, [](uint16_t x) { return x; })
#define _mm512_cvtepi32_ps(a) model::each_lane<__m512, float, int32_t>(a, [](int32_t x) { return float(x); })
#define _mm512_cvtph_ps(a) model::each_lane<__m512, float, uint16_t>(a, [](uint16_t x) { return _cvtsh_ss(x); })
