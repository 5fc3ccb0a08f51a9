// Python bindings for calibration: float matrix products, and the search for codes.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <set>
#include <vector>

#include "base/buffer.h"
#include "bindings/arguments.h"
#include "cpu/dispatch.h"
#include "solve/product.h"

namespace woq::bindings {
namespace {

void construct(Operand* self, const nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>& values,
               std::string_view isa, const ThreadTeam& team) {
  const Strided strided = {values.data(), extent(values, 0), extent(values, 1), values.stride(0), values.stride(1)};
  require(strided.lanes > 0 && strided.depth > 0, "an operand can't be empty");
  const ProductKernel* kernel = usable_isa(isa).product();
  require(kernel != nullptr, "this ISA has no product");
  const nb::gil_scoped_release unlocked;
  new (self) Operand(strided, *kernel, team);
}

void multiply(const Operand& self, const Operand& other, const Array<float, 2>& out, bool accumulate, bool lower,
              const ThreadTeam& team) {
  require(self.depth() == other.depth(), "the operands differ in depth");
  require_shape(out, {self.lanes(), other.lanes()}, "out");
  const nb::gil_scoped_release unlocked;
  self.multiply(other, out.data(), accumulate, lower, team);
}

void require_order(const Array<const int32_t, 1>& order, Index group_size) {
  const Index k = extent(order, 0);
  std::vector<bool> seen(k);
  for (Index i = 0; i < k; ++i) {
    require(order(i) >= 0 && order(i) < k && !seen[order(i)], "order must be a permutation");
    seen[order(i)] = true;
  }
  for (Index start = 0; start < k;) {
    const Index group = order(start) / group_size;
    const Index stop = start + std::min(group_size, k - group * group_size);
    for (; start < stop; ++start)
      require(start < k && order(start) / group_size == group, "order must keep groups whole");
  }
}

void search(const Array<const float, 2>& weights, const Array<const float, 2>& hessian,
            const Array<const int32_t, 1>& order, const Array<const float, 2>& feedback,
            const Array<const float, 1>& pivots, int bits, Index group_size, std::string_view grid,
            std::string_view scale_dtype, int trials, int sweeps, const Array<uint8_t, 2>& codes,
            const Array<float, 2>& scales, const Array<uint8_t, 2>& zeros, std::string_view isa_name,
            const ThreadTeam& team) {
  const Index n = extent(weights, 0);
  const Index k = extent(weights, 1);
  require_scheme(n, k, bits, group_size);
  require(trials > 0, "there must be a trial");
  const Index groups = ceil_div(k, group_size);
  require_shape(hessian, {k, k}, "hessian");
  require_shape(order, {k}, "order");
  require_shape(feedback, {k, k}, "feedback");
  require_shape(pivots, {k}, "pivots");
  require_shape(codes, {n, k}, "codes");
  require_shape(scales, {n, groups}, "scales");
  require_shape(zeros, {n, groups}, "zeros");
  require_order(order, group_size);
  const SearchJob job = {.weights = weights.data(),
                         .n = n,
                         .k = k,
                         .hessian = hessian.data(),
                         .order = order.data(),
                         .feedback = feedback.data(),
                         .pivots = pivots.data(),
                         .bits = bits,
                         .group_size = group_size,
                         .grid = choose<Grid>(grid, {"asym", "full", "restricted"}),
                         .scale_type = float_type(scale_dtype),
                         .trials = trials,
                         .sweeps = sweeps,
                         .codes = codes.data(),
                         .scales = scales.data(),
                         .zeros = zeros.data()};
  const Isa& isa = usable_isa(isa_name);
  const nb::gil_scoped_release unlocked;
  team.for_each(ceil_div(n, kPanel), [&](Index panel) {
    thread_local Buffer scratch;
    isa.search()(job, panel * kPanel, isa.row_ops(), scratch.reserve<float>(search_scratch(k, groups)));
  });
}

using Feedback = std::tuple<Array<const int32_t, 1>, Array<const float, 2>, Array<const float, 1>>;

// A codebook with the tables that it points to.
class OwnedCodebook {
 public:
  // `entries` are vectors of magnitudes, each of which stands for `unit` times itself.
  OwnedCodebook(const Array<const uint8_t, 2>& entries, float unit, bool has_parity) : unit_(unit) {
    const Index count = extent(entries, 0);
    const Index length = extent(entries, 1);
    require(length == kSignedRun || length == kSignedRun / 2, "a codebook's vectors must have 4 or 8 values");
    require(count > 0 && count <= 1024 && count % kEntriesAtOnce == 0,
            "a codebook must have 8, 16, ... or 1,024 entries");
    const std::set<uint8_t> magnitudes(entries.data(), entries.data() + entries.size());
    const Index base = std::ssize(magnitudes);
    require(base <= (length == kSignedRun ? 3 : kMostMagnitudes), "a codebook has too many magnitudes");
    float squares = 0;
    halves_.resize(2 * count);
    for (Index i = count * length - 1; i >= 0; --i) {
      uint8_t& half = halves_[2 * i / length];
      half = static_cast<uint8_t>(half * base + std::distance(magnitudes.begin(), magnitudes.find(entries.data()[i])));
    }
    for (Index i = 0; i < count * length; ++i) {
      vectors_.push_back(unit * static_cast<float>(entries.data()[i]));
      squares += vectors_.back() * vectors_.back();
    }
    codebook_ = {
        length,          base,      {}, sqrtf(squares / static_cast<float>(count * length)), count, halves_.data(),
        vectors_.data(), has_parity};
    std::ranges::transform(magnitudes, codebook_.magnitudes,
                           [&](uint8_t value) { return unit * static_cast<float>(value); });
  }
  OwnedCodebook(const OwnedCodebook&) = delete;
  OwnedCodebook& operator=(const OwnedCodebook&) = delete;

  void give_to(BlockSearchJob& job) const {
    require(job.grid.block_size > job.grid.group_size, "a codebook needs blocks of several groups");
    for (Index i = 0; job.order != nullptr && i < job.k; ++i) {
      require(
          job.order[i] % kSignedRun == i % kSignedRun && job.order[i] - job.order[i - i % kSignedRun] == i % kSignedRun,
          "order must keep a codebook's vectors as they are");
    }
    job.grid.codebook = &codebook_, job.grid.unit = unit_;
  }

 private:
  std::vector<uint8_t> halves_;
  std::vector<float> vectors_;
  Codebook codebook_ = {};
  float unit_;
};

void search_blocks(const Array<const float, 2>& weights, const std::optional<Feedback>& feedback,
                   const std::vector<int8_t>& allowed, std::pair<int8_t, int8_t> multiple_range, bool has_floor,
                   const OwnedCodebook* codebook, int breadth, const Array<int8_t, 2>& levels,
                   const Array<int8_t, 2>& multiples, const Array<int8_t, 2>& floor_multiples,
                   const Array<float, 2>& steps, const Array<float, 2>& floor_steps, std::string_view isa_name,
                   const ThreadTeam& team) {
  const Index n = extent(weights, 0);
  const Index k = extent(weights, 1);
  const Index groups = extent(multiples, 1);
  const Index blocks = extent(steps, 1);
  require(blocks > 0 && groups > 0 && groups % blocks == 0 && k % groups == 0, "groups and blocks must divide a row");
  require(k / groups == kLargestGroup || k / groups == kLargestGroup / 2, "a group must have 16 or 32 weights");
  require(breadth > 1 && breadth <= 64, "breadth must be from 2 to 64");
  require(allowed.size() > 1, "there must be two levels");
  const bool even = allowed.back() - allowed.front() + 1 == std::ssize(allowed);
  require(even || codebook != nullptr || std::ssize(allowed) == kTableSize, "uneven levels must be 16");
  require_shape(levels, {n, k}, "levels");
  require_shape(multiples, {n, groups}, "multiples");
  require_shape(floor_multiples, {n, groups}, "floor_multiples");
  require_shape(steps, {n, blocks}, "steps");
  require_shape(floor_steps, {n, blocks}, "floor_steps");
  BlockSearchJob job = {
      .weights = weights.data(),
      .n = n,
      .k = k,
      .order = nullptr,
      .feedback = nullptr,
      .pivots = nullptr,
      .grid = {k / blocks, k / groups, allowed.front(), allowed.back(), even ? nullptr : allowed.data(),
               multiple_range.first, multiple_range.second, has_floor},
      .breadth = breadth,
      .levels = levels.data(),
      .multiples = multiples.data(),
      .floor_multiples = floor_multiples.data(),
      .steps = steps.data(),
      .floor_steps = floor_steps.data()};
  if (feedback) {
    const auto& [order, shares, pivots] = *feedback;
    require_shape(order, {k}, "order");
    require_shape(shares, {k, k}, "feedback");
    require_shape(pivots, {k}, "pivots");
    require_order(order, job.grid.group_size);
    job.order = order.data(), job.feedback = shares.data(), job.pivots = pivots.data();
  }
  if (codebook != nullptr) codebook->give_to(job);
  const Isa& isa = usable_isa(isa_name);
  const nb::gil_scoped_release unlocked;
  team.for_each(ceil_div(n, kPanel), [&](Index panel) {
    thread_local Buffer scratch;
    isa.search_blocks()(job, panel * kPanel, isa.row_ops(), scratch.reserve<float>(block_search_scratch(k, blocks)));
  });
}

}  // namespace

void bind_solve(nb::module_& module) {
  using namespace nb::literals;
  module.def("has_product", [](std::string_view isa) { return usable_isa(isa).product() != nullptr; }, "isa"_a);
  nb::class_<Operand>(module, "Operand")
      .def("__init__", construct, "values"_a.noconvert(), "isa"_a, "team"_a)
      .def("__len__", &Operand::lanes)
      .def("multiply", multiply, "other"_a, "out"_a.noconvert(), "accumulate"_a, "lower"_a, "team"_a);
  module.def("search", search, "weights"_a.noconvert(), "hessian"_a.noconvert(), "order"_a.noconvert(),
             "feedback"_a.noconvert(), "pivots"_a.noconvert(), "bits"_a, "group_size"_a, "grid"_a, "scale_dtype"_a,
             "trials"_a, "sweeps"_a, "codes"_a.noconvert(), "scales"_a.noconvert(), "zeros"_a.noconvert(), "isa"_a,
             "team"_a);
  nb::class_<OwnedCodebook>(module, "Codebook")
      .def(nb::init<const Array<const uint8_t, 2>&, float, bool>(), "entries"_a.noconvert(), "unit"_a, "has_parity"_a);
  module.def("search_blocks", search_blocks, "weights"_a.noconvert(), "feedback"_a.none(), "allowed"_a,
             "multiple_range"_a, "has_floor"_a, "codebook"_a.none(), "breadth"_a, "levels"_a.noconvert(),
             "multiples"_a.noconvert(), "floor_multiples"_a.noconvert(), "steps"_a.noconvert(),
             "floor_steps"_a.noconvert(), "isa"_a, "team"_a);
}

}  // namespace woq::bindings
