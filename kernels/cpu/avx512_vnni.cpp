#include "cpu/dot_avx512_vnni.h"

namespace woq {

extern const Kernels kAvx512VnniKernels = {.int8 = &VnniGemm::kKernel};

}  // namespace woq
