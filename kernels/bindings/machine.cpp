// ISAs and threads.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/executor.h"
#include "bindings/arguments.h"
#include "cpu/dispatch.h"

namespace woq::bindings {

void bind_machine(nb::module_& module) {
  using namespace nb::literals;
  module.attr("MAX_THREADS") = kMaxThreads;

  nb::class_<Isa>(module, "Isa").def_ro("name", &Isa::name).def_prop_ro("usable", &Isa::usable);
  module.def("all_isas", [] { return std::vector<Isa>(all_isas().begin(), all_isas().end()); });

  nb::class_<Executor>(module, "Executor")
      .def(
          "__init__",
          [](Executor* self, int threads, bool borrow_openmp) {
            require(threads >= 1 && threads <= kMaxThreads, "threads must be from 1 to MAX_THREADS");
            new (self) Executor{threads, borrow_openmp};
          },
          "threads"_a, "borrow_openmp"_a = false);
  module.def("openmp_available", openmp_available);
}

}  // namespace woq::bindings
