#include "cpu/dispatch.h"

#include <stdexcept>
#include <string>

#include "base/cpu_features.h"
#include "built_isas.h"

namespace woq {

extern const Kernels kScalarKernels;

namespace {

constexpr Isa kIsas[] = {
    {"scalar", "", "", &kScalarKernels, true},
    {"avx2", "scalar", "AVX2 FMA3 F16C", built::avx2, true},
    {"avx_vnni", "avx2", "AVXVNNI", built::avx_vnni, true},
    {"avx512", "avx2", "AVX512F AVX512BW AVX512DQ AVX512VL", built::avx512, true},
    {"avx512_vnni", "avx512", "AVX512VNNI", built::avx512_vnni, true},
    {"avx512_bf16", "avx512_vnni", "AVX512BF16", built::avx512_bf16, true},
    {"amx", "avx512_bf16", "AMXTILE AMXINT8 AMXBF16", built::amx, false},
    {"neon", "scalar", "ASIMDDP", built::neon, false},
    {"neon_i8mm", "neon", "I8MM", built::neon_i8mm, false},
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

bool Isa::supported() const { return cpu_has(features) && (base.empty() || find(base)->supported()); }

bool Isa::usable() const { return kernels != nullptr && cpu_has(features) && (base.empty() || find(base)->usable()); }

RoundRow Isa::round_row() const { return inherited(*this, &Kernels::round_row); }

const RowOps& Isa::row_ops() const { return *inherited(*this, &Kernels::row_ops); }

SearchBlocks Isa::search_blocks() const { return inherited(*this, &Kernels::search_blocks); }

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
