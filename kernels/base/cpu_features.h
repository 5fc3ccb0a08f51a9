#pragma once

#include <cstdint>

namespace woq {

// What both the CPU and the operating system support.
enum CpuFeature : uint32_t {
  kAvx2 = 1U << 0,    // with FMA and F16C
  kAvx512 = 1U << 1,  // F, BW, DQ and VL
  kAvx512Vnni = 1U << 2,
};

uint32_t cpu_features();

}  // namespace woq
