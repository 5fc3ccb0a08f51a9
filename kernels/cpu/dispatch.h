// The one table of ISAs. The runtime, the tests and the benchmarks all enumerate it.
#pragma once

#include <span>
#include <string_view>

#include "cpu/kernel.h"

namespace woq {

struct Isa {
  std::string_view name;
  std::string_view base;      // the ISA whose kernels serve where this one has none
  std::string_view features;  // what it needs beyond its base, for cpu_has
  const Kernels* kernels;     // null on another architecture, or if the compiler couldn't build them
  bool run_on_hardware;       // if not, it is checked against the scalar kernels before its first use

  [[nodiscard]] bool supported() const;  // by this CPU
  [[nodiscard]] bool usable() const;     // supported, and built
  [[nodiscard]] RoundRow round_row() const;
  [[nodiscard]] const RowOps& row_ops() const;
  [[nodiscard]] const GemmKernel& gemm(Compute compute) const;
  [[nodiscard]] SearchBlocks search_blocks() const;
  [[nodiscard]] SearchPanel search() const;
  [[nodiscard]] const ProductKernel* product() const;  // null where integers are no faster than floats
};

// From the least preferred to the most.
std::span<const Isa> all_isas();

// Throws std::invalid_argument unless there is such an ISA and this CPU runs it.
const Isa& usable_isa(std::string_view name);

}  // namespace woq
