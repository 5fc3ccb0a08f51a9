// The one table of ISAs. The runtime, the tests and the benchmarks all enumerate it.
#pragma once

#include <span>
#include <string_view>

#include "cpu/kernel.h"

namespace woq {

struct Isa {
  std::string_view name;
  std::string_view base;      // the ISA whose kernels are used where this one has none
  std::string_view features;  // the CPU features that it needs beyond its base's, as cpu_has takes them
  const Kernels* kernels;     // null on another architecture, or if the compiler couldn't build them
  bool run_on_hardware;       // false if never tested on a real CPU: it is then self-tested before use

  [[nodiscard]] bool supported() const;  // whether this CPU has the features
  [[nodiscard]] bool usable() const;     // whether it is supported, and its kernels were built
  [[nodiscard]] RoundRow round_row() const;
  [[nodiscard]] const RowOps& row_ops() const;
  [[nodiscard]] const GemmKernel& gemm(Compute compute) const;
  [[nodiscard]] SearchBlocks search_blocks() const;
  [[nodiscard]] SearchPanel search() const;
  [[nodiscard]] const ProductKernel* product() const;  // null where integers are no faster than floats
};

// Returns every ISA, from the least preferred to the most.
std::span<const Isa> all_isas();

// Throws std::invalid_argument unless there is such an ISA and this CPU runs it.
const Isa& usable_isa(std::string_view name);

}  // namespace woq
