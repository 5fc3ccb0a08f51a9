// Compiled without ISA flags: it runs before anything is known about the CPU.
#include "base/cpu_features.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/os.h"

// clang defines _M_X64 on Windows too, but accepts _xgetbv only under -mxsave. So clang takes GCC's branch.
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(_M_X64)
#include <intrin.h>
#endif

namespace woq {
namespace {

#if defined(__x86_64__) || defined(_M_X64)

struct Cpuid {
  uint32_t eax, ebx, ecx, edx;
};

Cpuid cpuid(uint32_t leaf, uint32_t subleaf = 0) {
  Cpuid r{};
#ifndef __x86_64__
  __cpuidex(reinterpret_cast<int*>(&r), static_cast<int>(leaf), static_cast<int>(subleaf));
#else
  __cpuid_count(leaf, subleaf, r.eax, r.ebx, r.ecx, r.edx);
#endif
  return r;
}

// XCR0: the register files that the operating system saves on a context switch.
uint32_t saved_registers() {
#ifndef __x86_64__
  return static_cast<uint32_t>(_xgetbv(0));
#else
  uint32_t low = 0;
  uint32_t high = 0;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

// Bits of XCR0.
constexpr uint32_t kYmm = 0x6;
constexpr uint32_t kZmm = kYmm | 0xe0;
constexpr uint32_t kTiles = 0x60000;

struct Feature {
  std::string_view name;
  uint32_t leaf, subleaf;
  uint32_t Cpuid::* word;
  int bit;
  uint32_t registers;
};

constexpr Feature kFeatures[] = {
    {"FMA3", 1, 0, &Cpuid::ecx, 12, kYmm},       {"F16C", 1, 0, &Cpuid::ecx, 29, kYmm},
    {"AVX2", 7, 0, &Cpuid::ebx, 5, kYmm},        {"AVXVNNI", 7, 1, &Cpuid::eax, 4, kYmm},
    {"AVX512F", 7, 0, &Cpuid::ebx, 16, kZmm},    {"AVX512DQ", 7, 0, &Cpuid::ebx, 17, kZmm},
    {"AVX512BW", 7, 0, &Cpuid::ebx, 30, kZmm},   {"AVX512VL", 7, 0, &Cpuid::ebx, 31, kZmm},
    {"AVX512VNNI", 7, 0, &Cpuid::ecx, 11, kZmm}, {"AVX512BF16", 7, 1, &Cpuid::eax, 5, kZmm},
    {"AMXBF16", 7, 0, &Cpuid::edx, 22, kTiles},  {"AMXTILE", 7, 0, &Cpuid::edx, 24, kTiles},
    {"AMXINT8", 7, 0, &Cpuid::edx, 25, kTiles},
};

[[maybe_unused]] bool supported(const Feature& feature) {
  constexpr int kOsXsave = 27;
  if (cpuid(0).eax < 7 || (cpuid(1).ecx >> kOsXsave & 1U) == 0 || cpuid(7).eax < feature.subleaf) return false;
  if ((cpuid(feature.leaf, feature.subleaf).*feature.word >> feature.bit & 1U) == 0) return false;
  if ((saved_registers() & feature.registers) != feature.registers) return false;
  return feature.registers != kTiles || os::request_amx();
}

std::vector<std::string_view> detect() {
  std::vector<std::string_view> names;
  for (const Feature& feature : kFeatures) {
#ifndef WOQ_MODEL_ISAS
    if (!supported(feature)) continue;
#endif
    names.push_back(feature.name);
  }
  return names;
}

[[maybe_unused]] bool names_amd() { return cpuid(0).ecx == 0x444d4163; }  // the end of "AuthenticAMD"

#else

std::vector<std::string_view> detect() { return os::arm_features(); }
[[maybe_unused]] bool names_amd() { return false; }

#endif

}  // namespace

bool cpu_is_amd() {
#ifdef WOQ_MODEL_ISAS
  return true;
#else
  static const bool is_amd = names_amd();
  return is_amd;
#endif
}

bool cpu_prefers_one_stream() {
#ifdef WOQ_MODEL_ISAS
  return false;
#else
  static const bool is_zen5 = cpu_is_amd() && cpu_has("AVXVNNI");  // Zen 4 has only the AVX-512 form.
  return is_zen5;
#endif
}

bool cpu_has(std::string_view features) {
  static const std::vector<std::string_view> present = detect();
  while (!features.empty()) {
    const std::string_view name = features.substr(0, features.find(' '));
    if (std::ranges::find(present, name) == present.end()) return false;
    features.remove_prefix(std::min(features.size(), name.size() + 1));
  }
  return true;
}

}  // namespace woq
