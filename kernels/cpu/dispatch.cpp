#include "cpu/dispatch.h"

#include <stdexcept>
#include <string>

#include "base/cpu_features.h"

#ifdef WOQ_X86_KERNELS
#define WOQ_X86(kernels) (&(kernels))
#else
#define WOQ_X86(kernels) nullptr
#endif
#ifdef WOQ_ARM_KERNELS
#define WOQ_ARM(kernels) (&(kernels))
#else
#define WOQ_ARM(kernels) nullptr
#endif

namespace woq {

extern const Kernels kScalarKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512Kernels, kAvx512VnniKernels,
    kAvx512Bf16Kernels, kAmxKernels, kNeonKernels, kNeonI8mmKernels;

namespace {

constexpr Isa kIsas[] = {
    {"scalar", "", "", &kScalarKernels, true},
    {"avx2", "scalar", "AVX2 FMA3 F16C", WOQ_X86(kAvx2Kernels), true},
    {"avx_vnni", "avx2", "AVXVNNI", WOQ_X86(kAvxVnniKernels), false},
    {"avx512", "avx2", "AVX512F AVX512BW AVX512DQ AVX512VL", WOQ_X86(kAvx512Kernels), false},
    {"avx512_vnni", "avx512", "AVX512VNNI", WOQ_X86(kAvx512VnniKernels), false},
    {"avx512_bf16", "avx512_vnni", "AVX512BF16", WOQ_X86(kAvx512Bf16Kernels), false},
    {"amx", "avx512_bf16", "AMXTILE AMXINT8 AMXBF16", WOQ_X86(kAmxKernels), false},
    {"neon", "scalar", "ASIMDDP", WOQ_ARM(kNeonKernels), false},
    {"neon_i8mm", "neon", "I8MM", WOQ_ARM(kNeonI8mmKernels), false},
};

const Isa* find(std::string_view name) {
  for (const Isa& isa : kIsas) {
    if (isa.name == name) return &isa;
  }
  return nullptr;
}

template <class Entry>
Entry inherited(const Isa& isa, Entry Kernels::* entry) {
  const Isa* owner = &isa;
  while (owner->kernels->*entry == nullptr && !owner->base.empty()) owner = find(owner->base);
  return owner->kernels->*entry;
}

}  // namespace

bool Isa::usable() const { return kernels != nullptr && cpu_has(features) && (base.empty() || find(base)->usable()); }

RoundRow Isa::round_row() const { return inherited(*this, &Kernels::round_row); }

const RowOps& Isa::row_ops() const { return *inherited(*this, &Kernels::row_ops); }

SearchPanel Isa::search() const { return inherited(*this, &Kernels::search); }

const ProductKernel* Isa::product() const { return inherited(*this, &Kernels::product); }

const GemmKernel& Isa::gemm(Compute compute) const {
  constexpr const GemmKernel* Kernels::* kEntries[kComputeTypes] = {&Kernels::fp32, &Kernels::int8, &Kernels::bf16};
  return *inherited(*this, kEntries[static_cast<int>(compute)]);
}

std::span<const Isa> all_isas() { return kIsas; }

const Isa& usable_isa(std::string_view name) {
  if (const Isa* isa = find(name); isa != nullptr && isa->usable()) return *isa;
  throw std::invalid_argument("this CPU has no usable ISA named " + std::string(name));
}

}  // namespace woq
