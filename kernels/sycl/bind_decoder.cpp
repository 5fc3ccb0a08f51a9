// Python bindings for the decoder on a device. They match bindings/decoder.cpp, and add calls that choose or score
// tokens on the device, so that the logits need not be copied to the host.
#include "bindings/model.h"
#include "decoder/check.h"
#include "sycl/bindings.h"
#include "sycl/device_ops.h"

namespace woq::bindings {
namespace {

using device::DeviceOps;
using device::KvCache;
using DeviceModel = Model<DeviceOps>;

constexpr Index kHeadRows = 64;  // how many rows' logits are on the device at once

Index widest_input(const DeviceModel& model) {
  return std::max({model.width, Widths(model).branch, model.embedding->inputs()});
}

const Heads& heads_of(const DeviceModel::Layer& layer) { return std::get<DeviceModel::Attention>(layer.mixer).heads; }

const DeviceModel& checked(const DeviceModel& model) {
  check_model(model);
  for (const DeviceModel::Layer& layer : model.layers) {
    const auto* attention = std::get_if<DeviceModel::Attention>(&layer.mixer);
    require(attention != nullptr && attention->heads == heads_of(model.layers.front()) && !attention->value_norm &&
                attention->shared_layer < 0 && !attention->gated && attention->sinks.empty() && !layer.experts.router &&
                !model.layer_embeddings.table && model.activation != Activation::kClampedSilu,
            "a device runs only plain attention and dense MLPs");
  }
  return model;
}

class DeviceDecoder {
 public:
  DeviceDecoder(const DeviceModel& model, const std::shared_ptr<device::Device>& device, std::string_view cache_dtype)
      : device_(*device),
        decoder_(model, DeviceOps(device, model.ropes, widest_input(model))),
        cache_type_(float_type(cache_dtype)),
        hidden_(decoder_.ops().workspace(kHeadRows * width())),
        logits_(decoder_.ops().workspace(kHeadRows * vocabulary())),
        log_totals_(decoder_.ops().workspace(kHeadRows)),
        best_(device->allocate<int32_t>(kHeadRows)) {
    require(cache_type_ != FloatType::kBf16, "the cache is fp16 or fp32");
  }

  [[nodiscard]] Index width() const { return decoder_.model().head->inputs(); }
  [[nodiscard]] Index vocabulary() const { return decoder_.model().head->outputs(); }

  [[nodiscard]] Index cache_bytes(Index capacity) const {
    require(capacity > 0 && capacity <= Index{1} << 24, "a cache holds from 1 to 2^24 positions");
    return 2 * std::ssize(decoder_.model().layers) * features() * capacity * size_of(cache_type_);
  }

  // Allocates a pool of this many positions, which all the caches made from now on share.
  void plan_context(Index positions) {
    require(cache_bytes(positions) > 0, "there is no layer");
    on(device_, [&] {
      pool_.reset();
      pool_ = std::make_shared<device::KvPool>(device_, std::ssize(decoder_.model().layers), features(), positions,
                                               cache_type_);
    });
  }

  std::shared_ptr<KvCache> new_cache(Index capacity, const KvCache* start) {
    require(cache_bytes(capacity) > 0, "there is no layer");
    require_positions(decoder_.model(), capacity);
    return on(device_, [&] {
      require(pool_ != nullptr, "no context is planned");
      require(start == nullptr || (&start->pool() == pool_.get() && start->length() <= capacity),
              "that cache does not fit");
      auto cache = std::make_shared<KvCache>(pool_, capacity);
      if (start != nullptr) decoder_.ops().copy_cache(*start, *cache);
      return cache;
    });
  }

  Traced forward(const PythonRequests<KvCache>& given, const Array<float, 2>& hidden, bool traced) {
    return on(device_, [&] {
      require_shape(hidden, {accept(given), width()}, "hidden");
      Traced seen;
      const auto record = [&](const float* values, Index rows, Index count) {
        device_.copy(seen.emplace_back(rows * count).data(), values, rows * count);
        device_.wait();
      };
      const Decoder<DeviceOps>::Trace trace = record;
      run(hidden.data(), false, traced ? &trace : nullptr);
      device_.wait();
      return seen;
    });
  }

  // Writes the likeliest token at each wanted position, or -1 if a logit is not finite. Only these leave the device.
  void choose(const PythonRequests<KvCache>& given, const Array<int32_t, 1>& best) {
    on(device_, [&] {
      const Index rows = accept(given);
      require(rows > 0 && rows <= kHeadRows, "too many rows are wanted");
      require_shape(best, {rows}, "best");
      run(hidden_, true, nullptr);
      decoder_.logits(hidden_, rows, logits_);
      decoder_.ops().summarize(logits_, rows, vocabulary(), best_.get(), log_totals_);
      device_.copy(best.data(), best_.get(), rows);
      device_.wait();
    });
  }

  void logits(const Array<const float, 2>& hidden, const Array<float, 2>& out) {
    require_shape(out, {extent(hidden, 0), vocabulary()}, "out");
    through_head(hidden, [&](Index first, Index rows) {
      device_.copy(out.data() + first * vocabulary(), logits_, rows * vocabulary());
    });
  }

  // Writes, for each row of `hidden`, the log-probability of its token and the likeliest token.
  void score(const Array<const float, 2>& hidden, const Array<const int32_t, 1>& tokens, const Array<float, 1>& out,
             const Array<int32_t, 1>& best) {
    const Index count = extent(hidden, 0);
    require_shape(tokens, {count}, "tokens");
    require_shape(out, {count}, "out");
    require_shape(best, {count}, "best");
    for (Index i = 0; i < count; ++i) require(tokens(i) >= 0 && tokens(i) < vocabulary(), "no such token");
    through_head(hidden, [&](Index first, Index rows) {
      decoder_.ops().summarize(logits_, rows, vocabulary(), best_.get(), log_totals_);
      device_.copy(best.data() + first, best_.get(), rows);
      device_.copy(best_.get(), tokens.data() + first, rows);
      decoder_.ops().pick(logits_, rows, vocabulary(), best_.get(), log_totals_);
      device_.copy(out.data() + first, log_totals_, rows);
    });
  }

 private:
  [[nodiscard]] Index features() const { return heads_of(decoder_.model().layers.front()).key_width(); }

  Index accept(const PythonRequests<KvCache>& given) {
    const auto ours = [&](const KvCache& cache) { return &cache.pool() == pool_.get(); };
    return accept_requests(decoder_.model(), given, ours, requests_);
  }

  void run(float* hidden, bool on_device, const Decoder<DeviceOps>::Trace* trace) {
    decoder_.ops().keep_outputs = on_device;
    const auto between_chunks = [&] {
      device_.wait();
      allow_ctrl_c();
    };
    decoder_.forward(requests_, hidden, between_chunks, trace);
  }

  template <class Finish>
  void through_head(const Array<const float, 2>& hidden, const Finish& finish) {
    const Index count = extent(hidden, 0);
    require_shape(hidden, {count, width()}, "hidden");
    on(device_, [&] {
      for (Index first = 0; first < count; first += kHeadRows) {
        const Index rows = std::min(kHeadRows, count - first);
        device_.copy(hidden_, hidden.data() + first * width(), rows * width());
        decoder_.logits(hidden_, rows, logits_);
        finish(first, rows);
      }
      device_.wait();
    });
  }

  device::Device& device_;
  Decoder<DeviceOps> decoder_;
  FloatType cache_type_;
  float *hidden_, *logits_, *log_totals_;
  device::Memory<int32_t> best_;
  std::shared_ptr<device::KvPool> pool_;
  std::vector<Decoder<DeviceOps>::Request> requests_;
};

}  // namespace

void bind_device_decoder(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<DeviceOps::Norm>(module, "Norm")
      .def(
          "__init__",
          [](DeviceOps::Norm* self, device::Device& device, const Array<const float, 2>& values, float epsilon,
             bool centred) {
            require(extent(values, 0) == 2 && values.size() > 0, "a norm is a weight and a bias");
            auto memory = on(device, [&] { return device.upload(std::span(values.data(), values.size())); });
            new (self) DeviceOps::Norm{std::move(memory), extent(values, 1), epsilon, centred};
          },
          "device"_a, "values"_a.noconvert(), "epsilon"_a, "centred"_a);
  bind_model<DeviceOps>(module);
  nb::class_<DeviceDecoder>(module, "Decoder")
      .def(
          "__init__",
          [](DeviceDecoder* self, const DeviceModel& model, device::Device& device, std::string_view cache_dtype) {
            on(device, [&] { new (self) DeviceDecoder(checked(model), device.shared_from_this(), cache_dtype); });
          },
          "model"_a, "device"_a, "cache_dtype"_a)
      .def_prop_ro("head_shape", [](const DeviceDecoder& self) { return std::tuple(self.vocabulary(), self.width()); })
      .def("cache_bytes", &DeviceDecoder::cache_bytes, "capacity"_a)
      .def("plan_context", &DeviceDecoder::plan_context, "positions"_a)
      .def("new_cache", &DeviceDecoder::new_cache, "capacity"_a, "start"_a.none() = nb::none())
      .def(
          "forward",
          [](DeviceDecoder& self, const PythonRequests<KvCache>& requests, const Array<float, 2>& hidden, bool traced) {
            return as_arrays(self.forward(requests, hidden, traced));
          },
          "requests"_a, "hidden"_a.noconvert(), "traced"_a = false)
      .def("choose", &DeviceDecoder::choose, "requests"_a, "best"_a.noconvert())
      .def("logits", &DeviceDecoder::logits, "hidden"_a.noconvert(), "out"_a.noconvert())
      .def("score", &DeviceDecoder::score, "hidden"_a.noconvert(), "tokens"_a.noconvert(), "out"_a.noconvert(),
           "best"_a.noconvert());
}

}  // namespace woq::bindings
