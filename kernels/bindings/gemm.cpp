// Python bindings for rounding, matrices and their products.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/arguments.h"
#include "cpu/dispatch.h"
#include "ops/matmul.h"
#include "pack/bit_stream.h"
#include "pack/dense_matrix.h"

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

void construct_dense(DenseMatrix* self, const FloatBytes& values, std::string_view dtype, const ThreadTeam& team) {
  const FloatType type = float_type(dtype);
  require(values.size() > 0 && extent(values, 1) % size_of(type) == 0, "values must hold whole floats");
  const nb::gil_scoped_release unlocked;
  new (self) DenseMatrix(reinterpret_cast<const std::byte*>(values.data()), extent(values, 0),
                         extent(values, 1) / size_of(type), type, team);
}

PackedMatrix pack_blocks(std::string_view type, const Array<const uint8_t, 2>& rows,
                         const Array<const uint8_t, 1>& codebook, const ThreadTeam& team) {
  const GgufWeight weight = {
      gguf_type(type), extent(rows, 0), {rows.data(), rows.size()}, {codebook.data(), codebook.size()}};
  const nb::gil_scoped_release unlocked;
  return {weight, team};
}

using FormFields = std::array<Index, sizeof(Form) / sizeof(Index)>;

nb::object map_panels(const std::vector<Index>& fields, const Array<const uint8_t, 1>& panels) {
  require(fields.size() == FormFields().size(), "a saved matrix's form has the wrong length");
  const auto form = read_as<Form>(fields.data());
  const SavedPanels saved = {std::as_bytes(std::span(panels.data(), panels.size())),
                             std::make_shared<Array<const uint8_t, 1>>(panels)};
  return form.kind == Form::kDense ? nb::cast(DenseMatrix(form, saved)) : nb::cast(PackedMatrix(form, saved));
}

// Returns the class of a matrix, with what is needed to save one.
template <class Matrix>
nb::class_<Matrix> bind_matrix(nb::module_& module, const char* name) {
  return nb::class_<Matrix>(module, name)
      .def_prop_ro("shape", [](const Matrix& self) { return std::pair(self.form().n, self.form().k); })
      .def_prop_ro("nbytes", &Matrix::bytes)
      .def_prop_ro("form", [](const Matrix& self) { return std::bit_cast<FormFields>(self.form()); })
      .def_prop_ro(
          "panels",
          [](const Matrix& self) {
            return nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>(reinterpret_cast<const uint8_t*>(self.panel(0)),
                                                                      {static_cast<size_t>(self.bytes())});
          },
          nb::rv_policy::reference_internal);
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

  bind_matrix<DenseMatrix>(module, "DenseMatrix")
      .def("__init__", construct_dense, "values"_a.noconvert(), "dtype"_a, "team"_a);
  bind_matrix<PackedMatrix>(module, "PackedMatrix")
      .def("__init__", construct, "packed"_a.noconvert(), "scales"_a.noconvert(), "zeros"_a.noconvert().none(), "k"_a,
           "bits"_a, "group_size"_a, "scale_dtype"_a, "team"_a)
      .def("multiply", multiply, "x"_a.noconvert(), "bias"_a.noconvert().none(), "out"_a.noconvert(), "isa"_a,
           "compute"_a, "team"_a)
      .def("read_rows", read_rows, "rows"_a.noconvert(), "out"_a.noconvert(), "team"_a);

  nb::dict codebook_sizes;
  for (const GgufType& type : gguf_types()) codebook_sizes[nb::cast(type.name)] = type.codebook_size;
  module.attr("CODEBOOK_SIZES") = codebook_sizes;
  module.attr("LAYOUT_VERSION") = kLayoutVersion;
  module.def("pack_blocks", pack_blocks, "type"_a, "rows"_a.noconvert(), "codebook"_a.noconvert(), "team"_a);
  module.def("map_panels", map_panels, "form"_a, "panels"_a.noconvert());
}

}  // namespace woq::bindings
