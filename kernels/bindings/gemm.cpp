// Python bindings for rounding, packed matrices and their products.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include "bindings/arguments.h"
#include "cpu/dispatch.h"
#include "ops/matmul.h"
#include "pack/bit_stream.h"

namespace woq::bindings {
namespace {

RoundStatus round_weights(const FloatBytes& weights, std::string_view weight_dtype, int bits, Index group_size,
                          std::string_view grid, std::string_view scale_dtype, const Array<int32_t, 2>& packed,
                          const Array<uint8_t, 2>& scales, const std::optional<Array<uint8_t, 2>>& zeros,
                          std::string_view isa, const ThreadTeam& team) {
  const FloatType weight_type = float_type(weight_dtype);
  const RoundJob job = {.weights = reinterpret_cast<const std::byte*>(weights.data()),
                        .weight_type = weight_type,
                        .n = extent(weights, 0),
                        .k = extent(weights, 1) / size_of(weight_type),
                        .bits = bits,
                        .group_size = group_size,
                        .grid = choose<Grid>(grid, {"asym", "full", "restricted"}),
                        .scale_type = float_type(scale_dtype),
                        .packed = reinterpret_cast<std::byte*>(packed.data()),
                        .scales = scales.data(),
                        .zeros = zeros ? zeros->data() : nullptr};
  require_scheme(job.n, job.k, bits, group_size);
  const Index groups = ceil_div(job.k, group_size);
  require_shape(weights, {job.n, job.k * size_of(weight_type)}, "weights");
  require_shape(packed, {job.n, packed_row_bytes(job.k, bits) / 4}, "packed");
  require_shape(scales, {job.n, groups * size_of(job.scale_type)}, "scales");
  require(zeros.has_value() == (job.grid == Grid::kAsym), "zeros go with asym, and only with it");
  if (zeros) require_shape(*zeros, {job.n, groups}, "zeros");
  const RoundRow round_row = usable_isa(isa).round_row();
  const nb::gil_scoped_release unlocked;
  return round_to_nearest(job, round_row, team);
}

void construct(PackedMatrix* self, const Array<const int32_t, 2>& packed, const FloatBytes& scales,
               const std::optional<Array<const uint8_t, 2>>& zeros, Index k, int bits, Index group_size,
               std::string_view scale_dtype, const ThreadTeam& team) {
  const StoredWeight weight = {.n = extent(packed, 0),
                               .k = k,
                               .bits = bits,
                               .group_size = group_size,
                               .scale_type = float_type(scale_dtype),
                               .packed = reinterpret_cast<const std::byte*>(packed.data()),
                               .scales = reinterpret_cast<const std::byte*>(scales.data()),
                               .zeros = zeros ? zeros->data() : nullptr};
  require_scheme(weight.n, k, bits, group_size);
  const Index groups = ceil_div(k, group_size);
  require_shape(packed, {weight.n, packed_row_bytes(k, bits) / 4}, "packed");
  require_shape(scales, {weight.n, groups * size_of(weight.scale_type)}, "scales");
  if (zeros) require_shape(*zeros, {weight.n, groups}, "zeros");
  const nb::gil_scoped_release unlocked;
  new (self) PackedMatrix(weight, team);
}

void multiply(const PackedMatrix& weight, const Array<const float, 2>& x,
              const std::optional<Array<const float, 1>>& bias, const Array<float, 2>& out, std::string_view isa,
              std::string_view compute, const ThreadTeam& team) {
  const Index m = extent(x, 0);
  require_shape(x, {m, weight.layout().k}, "x");
  require_shape(out, {m, weight.layout().n}, "out");
  if (bias) require_shape(*bias, {weight.layout().n}, "bias");
  const Matmul matmul{usable_isa(isa).gemm(compute_type(compute)), team, has_two_terms(compute)};
  const nb::gil_scoped_release unlocked;
  matmul(x.data(), m, weight, bias ? bias->data() : nullptr, out.data());
}

void read_rows(const PackedMatrix& weight, const Array<const int64_t, 1>& rows, const Array<float, 2>& out,
               const ThreadTeam& team) {
  const Layout& layout = weight.layout();
  require_shape(out, {extent(rows, 0), layout.k}, "out");
  const nb::gil_scoped_release unlocked;
  team.for_each(extent(rows, 0), [&](Index i) {
    const int64_t row = rows(i);
    if (row < 0 || row >= layout.n) {
      throw std::out_of_range("there is no row " + std::to_string(row) + " among " + std::to_string(layout.n));
    }
    weight.read_row(row, out.data() + i * layout.k);
  });
}

}  // namespace

void bind_gemm(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<RoundStatus>(module, "RoundStatus")
      .value("OK", RoundStatus::kOk)
      .value("SCALE_TOO_LARGE", RoundStatus::kScaleTooLarge)
      .value("WEIGHT_NOT_FINITE", RoundStatus::kWeightNotFinite);
  module.def("round_to_nearest", round_weights, "weights"_a.noconvert(), "weight_dtype"_a, "bits"_a, "group_size"_a,
             "grid"_a, "scale_dtype"_a, "packed"_a.noconvert(), "scales"_a.noconvert(), "zeros"_a.noconvert().none(),
             "isa"_a, "team"_a);

  nb::class_<PackedMatrix>(module, "PackedMatrix")
      .def("__init__", construct, "packed"_a.noconvert(), "scales"_a.noconvert(), "zeros"_a.noconvert().none(), "k"_a,
           "bits"_a, "group_size"_a, "scale_dtype"_a, "team"_a)
      .def_prop_ro("shape", [](const PackedMatrix& self) { return std::pair(self.layout().n, self.layout().k); })
      .def_prop_ro("nbytes", &PackedMatrix::bytes)
      .def("multiply", multiply, "x"_a.noconvert(), "bias"_a.noconvert().none(), "out"_a.noconvert(), "isa"_a,
           "compute"_a, "team"_a)
      .def("read_rows", read_rows, "rows"_a.noconvert(), "out"_a.noconvert(), "team"_a);
}

}  // namespace woq::bindings
