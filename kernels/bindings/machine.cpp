// Python bindings for ISAs, threads, and measurements of the machine's peak speed.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/thread_team.h"
#include "bindings/arguments.h"
#include "cpu/dispatch.h"
#include "ops/limits.h"

namespace woq::bindings {

void bind_machine(nb::module_& module) {
  using namespace nb::literals;
  module.attr("MAX_THREADS") = kMaxThreads;

  nb::class_<Isa>(module, "Isa")
      .def_ro("name", &Isa::name)
      .def_ro("base", &Isa::base)
      .def_ro("features", &Isa::features)
      .def_ro("run_on_hardware", &Isa::run_on_hardware)
      .def_prop_ro("supported", &Isa::supported)
      .def_prop_ro("usable", &Isa::usable);
  module.def("all_isas", [] { return std::vector<Isa>(all_isas().begin(), all_isas().end()); });

  nb::class_<ThreadTeam>(module, "ThreadTeam")
      .def(
          "__init__",
          [](ThreadTeam* self, int threads, bool borrow_openmp) {
            require(threads >= 1 && threads <= kMaxThreads, "threads must be from 1 to MAX_THREADS");
            new (self) ThreadTeam{threads, borrow_openmp};
          },
          "threads"_a, "borrow_openmp"_a = false);
  module.def("openmp_available", openmp_available);
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  module.def("place_helpers", place_helpers, "homes"_a, unlocked);

  module.def(
      "arithmetic_limit",
      [](std::string_view isa, std::string_view compute, const ThreadTeam& team) {
        return arithmetic_limit(usable_isa(isa).gemm(compute_type(compute)), team);
      },
      "isa"_a, "compute"_a, "team"_a, unlocked);
  module.def(
      "bandwidth_limit",
      [](Index bytes, const ThreadTeam& team) {
        require(bytes >= Index{1} << 22, "bytes must be at least 4 MiB");
        return bandwidth_limit(bytes, team);
      },
      "bytes"_a, "team"_a, unlocked);
}

}  // namespace woq::bindings
