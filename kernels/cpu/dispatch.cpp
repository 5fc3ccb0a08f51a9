#include "cpu/dispatch.h"

#include <stdexcept>
#include <string>

#include "base/cpu_features.h"

#ifdef WOQ_X86_KERNELS
#define WOQ_X86(kernels) (&(kernels))
#else
#define WOQ_X86(kernels) nullptr
#endif

namespace woq {

extern const Kernels kScalarKernels, kAvx2Kernels, kAvx512VnniKernels;

namespace {

constexpr Isa kIsas[] = {
    {"scalar", "", 0, &kScalarKernels},
    {"avx2", "scalar", kAvx2, WOQ_X86(kAvx2Kernels)},
    {"avx512_vnni", "avx2", kAvx2 | kAvx512 | kAvx512Vnni, WOQ_X86(kAvx512VnniKernels)},
};

template <class Entry>
Entry inherited(const Isa& isa, Entry Kernels::* entry) {
  const Isa* owner = &isa;
  while (owner->kernels->*entry == nullptr) owner = &usable_isa(owner->base);
  return owner->kernels->*entry;
}

}  // namespace

bool Isa::usable() const { return kernels != nullptr && (cpu_features() & needs) == needs; }

RoundRow Isa::round_row() const { return inherited(*this, &Kernels::round_row); }

const GemmKernel& Isa::gemm(Compute compute) const {
  return *inherited(*this, compute == Compute::kInt8 ? &Kernels::int8 : &Kernels::fp32);
}

std::span<const Isa> all_isas() { return kIsas; }

const Isa& usable_isa(std::string_view name) {
  for (const Isa& isa : kIsas) {
    if (isa.name == name && isa.usable()) return isa;
  }
  throw std::invalid_argument("this CPU has no usable ISA named " + std::string(name));
}

}  // namespace woq
