#include "bindings/arguments.h"

NB_MODULE(_native, module) {           // NOLINT
  nanobind::set_leak_warnings(false);  // torch keeps modules alive past the interpreter's end
  woq::bindings::bind_machine(module);
  woq::bindings::bind_gemm(module);
  woq::bindings::bind_decoder(module);
  woq::bindings::bind_solve(module);
}
