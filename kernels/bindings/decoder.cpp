// Python bindings for the native engine: the weights, and the Decoder that is assembled from them.
#include <nanobind/stl/optional.h>

#include <mutex>

#include "bindings/model.h"
#include "cpu/dispatch.h"
#include "decoder/check.h"
#include "ops/cpu_ops.h"

namespace woq::bindings {
namespace {

using CpuModel = Model<CpuOps>;
using Vector = std::optional<Array<const float, 1>>;

std::vector<float> copy_of(const Vector& values) {
  return values ? std::vector<float>(values->data(), values->data() + values->size()) : std::vector<float>();
}

// A decoder that checks its arguments, and takes one caller at a time.
class GuardedDecoder {
 public:
  GuardedDecoder(const CpuModel& model, std::string_view isa, const ThreadTeam& team, std::string_view cache_dtype)
      : decoder_((check_model(model), model), CpuOps(usable_isa(isa).row_ops(), team.threads())),
        format_(cache_format(model, choose<FloatType>(cache_dtype, {"fp32", "bf16", "fp16", "int8"}))) {
    for (const LayerFormat& layer : format_) require(layer.head_size <= kMaxHeadSize, "a head is too large");
    require(cache_dtype != "bf16", "the cache is fp32, fp16 or int8");
  }

  [[nodiscard]] std::tuple<Index, Index> head_shape() const {
    return {decoder_.model().head->outputs(), decoder_.model().head->inputs()};
  }

  [[nodiscard]] Index cache_bytes(Index capacity) const {
    require(capacity > 0 && capacity <= Index{1} << 24, "a cache holds from 1 to 2^24 positions");
    Index bytes = 0;
    for (const LayerFormat& layer : format_) bytes += layer.bytes(capacity) + layer.scale_bytes(capacity);
    return bytes;
  }

  [[nodiscard]] Index guess_bytes() const {
    Index floats = 0;
    for (const LayerFormat& layer : format_) floats += layer.guess_floats;
    return floats * size_of(FloatType::kFp32);
  }

  std::shared_ptr<KvCache> new_cache(Index capacity, const KvCache* start) const {
    require(cache_bytes(capacity) > 0, "there is no layer");
    require_positions(decoder_.model(), capacity);
    require(start == nullptr || (start->format() == format_ && start->length() <= capacity), "that cache does not fit");
    auto cache = std::make_shared<KvCache>(format_, capacity);
    if (start != nullptr) cache->copy_from(*start);
    return cache;
  }

  Traced forward(const PythonRequests<KvCache>& given, const Array<float, 2>& hidden, bool traced) {
    // A fork may have left the mutex locked for good, so the child makes a new one. The GIL guards this.
    if (std::exchange(forks_, fork_count()) != fork_count()) std::construct_at(&mutex_);
    const nb::gil_scoped_release unlocked;
    const std::scoped_lock one_caller(mutex_);
    const auto ours = [&](const KvCache& cache) { return cache.format() == format_; };
    const Index wanted_rows = accept_requests(decoder_.model(), given, ours, requests_);
    require_shape(hidden, {wanted_rows, decoder_.model().head->inputs()}, "hidden");

    Traced seen;
    const auto record = [&](const float* values, Index rows, Index width) {
      seen.emplace_back(values, values + rows * width);
    };
    const Decoder<CpuOps>::Trace trace = record;
    decoder_.forward(requests_, hidden.data(), [] { allow_ctrl_c(); }, traced ? &trace : nullptr);
    return seen;
  }

  void logits(const Array<const float, 2>& hidden, const Array<float, 2>& out) {
    const Linear& head = *decoder_.model().head;
    require_shape(hidden, {extent(hidden, 0), head.inputs()}, "hidden");
    require_shape(out, {extent(hidden, 0), head.outputs()}, "out");
    const nb::gil_scoped_release unlocked;
    decoder_.logits(hidden.data(), extent(hidden, 0), out.data());
  }

 private:
  using Request = Decoder<CpuOps>::Request;

  Decoder<CpuOps> decoder_;
  CacheFormat format_;
  std::vector<Request> requests_;
  std::mutex mutex_;
  int forks_ = fork_count();
};

void bind_weights(nb::module_& module) {
  using namespace nb::literals;
  // A Linear can't be changed once it is built, since a decoder checks its shape only once.
  using Part = std::tuple<std::shared_ptr<PackedMatrix>, std::shared_ptr<DenseMatrix>, Vector>;
  nb::class_<Linear>(module, "Linear")
      .def(
          "__init__",
          [](Linear* self, const std::vector<Part>& parts, std::string_view isa, std::string_view compute) {
            Linear linear;
            for (const auto& [packed, dense, bias] : parts) {
              require(!packed != !dense, "a part is packed or dense");
              packed ? linear.append(packed, usable_isa(isa).gemm(compute_type(compute)), copy_of(bias),
                                     has_two_terms(compute))
                     : linear.append(dense, copy_of(bias));
            }
            new (self) Linear(std::move(linear));
          },
          "parts"_a.none(), "isa"_a, "compute"_a)
      .def_prop_ro("inputs", &Linear::inputs)
      .def_prop_ro("outputs", &Linear::outputs);

  nb::class_<CpuOps::Norm>(module, "Norm")
      .def(
          "__init__",
          [](CpuOps::Norm* self, const Array<const float, 1>& weight, const Array<const float, 1>& bias, float epsilon,
             bool centred) {
            require_shape(bias, {extent(weight, 0)}, "bias");
            new (self) CpuOps::Norm{copy_of(weight), copy_of(bias), epsilon, centred};
          },
          "weight"_a.noconvert(), "bias"_a.noconvert(), "epsilon"_a, "centred"_a);
}

}  // namespace

void bind_decoder(nb::module_& module) {
  using namespace nb::literals;
  bind_weights(module);
  bind_model<CpuOps>(module);
  module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  nb::class_<GuardedDecoder>(module, "Decoder")
      .def(nb::init<const CpuModel&, std::string_view, const ThreadTeam&, std::string_view>(), "model"_a, "isa"_a,
           "team"_a, "cache_dtype"_a)
      .def_prop_ro("head_shape", &GuardedDecoder::head_shape)
      .def_prop_ro("guess_bytes", &GuardedDecoder::guess_bytes)
      .def("cache_bytes", &GuardedDecoder::cache_bytes, "capacity"_a)
      .def("new_cache", &GuardedDecoder::new_cache, "capacity"_a, "start"_a.none() = nb::none())
      .def(
          "forward",
          [](GuardedDecoder& self, const PythonRequests<KvCache>& requests, const Array<float, 2>& hidden,
             bool traced) { return as_arrays(self.forward(requests, hidden, traced)); },
          "requests"_a, "hidden"_a.noconvert(), "traced"_a = false)
      .def("logits", &GuardedDecoder::logits, "hidden"_a.noconvert(), "out"_a.noconvert());
}

}  // namespace woq::bindings
