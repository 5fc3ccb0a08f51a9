// Compiled without ISA flags: it runs before anything is known about the CPU.
#include "base/cpu_features.h"

#if defined(_M_X64)
#include <intrin.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace woq {
namespace {

#if defined(WOQ_MODEL_ISAS)

uint32_t detect() { return ~0U; }

#elif defined(__x86_64__) || defined(_M_X64)

struct Cpuid {
  uint32_t eax, ebx, ecx, edx;
};

Cpuid cpuid(uint32_t leaf, uint32_t subleaf = 0) {
  Cpuid r{};
#ifdef _M_X64
  __cpuidex(reinterpret_cast<int*>(&r), static_cast<int>(leaf), static_cast<int>(subleaf));
#else
  __cpuid_count(leaf, subleaf, r.eax, r.ebx, r.ecx, r.edx);
#endif
  return r;
}

// XCR0: the register files that the operating system saves on a context switch.
uint32_t saved_registers() {
#ifdef _M_X64
  return static_cast<uint32_t>(_xgetbv(0));
#else
  uint32_t low = 0;
  uint32_t high = 0;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

template <class... Bits>
bool all_set(uint32_t word, Bits... bits) {
  return (((word >> bits) & 1U) && ...);
}

uint32_t detect() {
  if (cpuid(0).eax < 7 || !all_set(cpuid(1).ecx, /*FMA*/ 12, /*OSXSAVE*/ 27, /*AVX*/ 28, /*F16C*/ 29)) return 0;
  const uint32_t saved = saved_registers();
  const Cpuid leaf7 = cpuid(7);
  if (!all_set(saved, /*xmm*/ 1, /*ymm*/ 2) || !all_set(leaf7.ebx, /*AVX2*/ 5)) return 0;
  uint32_t features = kAvx2;
  if (all_set(saved, /*masks*/ 5, /*zmm*/ 6, 7) && all_set(leaf7.ebx, /*F*/ 16, /*DQ*/ 17, /*BW*/ 30, /*VL*/ 31)) {
    features |= kAvx512;
    if (all_set(leaf7.ecx, 11)) features |= kAvx512Vnni;
  }
  return features;
}

#else

uint32_t detect() { return 0; }

#endif

}  // namespace

uint32_t cpu_features() {
  static const uint32_t features = detect();
  return features;
}

}  // namespace woq
