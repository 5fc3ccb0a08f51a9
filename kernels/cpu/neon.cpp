#include "cpu/gemm_dense.h"
#include "cpu/gemm_fp32.h"
#include "cpu/gemm_int8.h"
#include "cpu/row_ops.h"
#include "cpu/vec_neon.h"

namespace woq {
namespace {

constexpr RowOps kRowOps = row_ops(DenseGemm<Neon, 6>::run);
using Fp32 = Fp32Gemm<Neon, 6, 1, 8>;
using Int8 = Int8Gemm<Neon, DotStep<Neon, NeonDot>, 4, 1, 32>;

}  // namespace

// round_row is inherited: Arm's baseline includes NEON, so the scalar file's rounding is already vectorized.
extern const Kernels kNeonKernels = {nullptr, &Fp32::kKernel, &kInt8Kernel<Int8>, &Fp32::kBf16Kernel, &kRowOps};

}  // namespace woq
