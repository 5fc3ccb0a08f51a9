#include "bindings/arguments.h"

NB_MODULE(_native, module) {  // NOLINT
  woq::bindings::bind_machine(module);
  woq::bindings::bind_gemm(module);
}
