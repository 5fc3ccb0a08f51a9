// The parts of the decoder's bindings that the CPU and SYCL back ends share.
#pragma once

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/arguments.h"
#include "decoder/decoder.h"

namespace woq::bindings {

template <class Cache>
using PythonRequests = std::vector<std::tuple<std::shared_ptr<Cache>, std::vector<int32_t>, Index>>;

// The arrays that a Decoder::Trace received, in order.
using Traced = std::vector<std::vector<float>>;

inline nb::list as_arrays(Traced traced) {
  nb::list arrays;
  for (std::vector<float>& values : traced) {
    arrays.append(nb::ndarray<nb::numpy, float>(values.data(), {values.size()}).cast(nb::rv_policy::copy));
  }
  return arrays;
}

inline void allow_ctrl_c() {
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

template <class Ops>
void require_positions(const Model<Ops>& model, Index capacity) {
  require(!model.positions || capacity + model.position_offset <= model.positions->outputs(),
          "the position table is shorter than the context");
}

// Validates `given`, and fills `requests` with views of it. Returns how many rows of output are wanted.
template <class Ops, class Belongs>
Index accept_requests(const Model<Ops>& model, const PythonRequests<typename Ops::Cache>& given, const Belongs& belongs,
                      std::vector<typename Decoder<Ops>::Request>& requests) {
  requests.clear();
  Index wanted_rows = 0;
  for (const auto& [cache, tokens, wanted] : given) {
    require(cache && belongs(*cache), "that cache belongs to another decoder");
    require(std::ranges::count(requests, cache.get(), &Decoder<Ops>::Request::cache) == 0, "a cache may appear once");
    require(cache->length() + std::ssize(tokens) <= cache->capacity(), "the cache is full");
    require(wanted >= 0 && wanted <= std::ssize(tokens), "more rows are wanted than there are tokens");
    for (const int32_t token : tokens) require(token >= 0 && token < model.embedding->outputs(), "no such token");
    requests.push_back({cache.get(), tokens, wanted});
    wanted_rows += wanted;
  }
  return wanted_rows;
}

// These structs need no validation here, since a decoder copies its model and then validates the copy.
template <class Ops>
void bind_mixers(nb::module_& module) {
  using M = Model<Ops>;
  nb::class_<Heads>(module, "Heads")
      .def(nb::init<>())
      .def_rw("queries", &Heads::queries)
      .def_rw("keys", &Heads::keys)
      .def_rw("size", &Heads::size);
  nb::class_<Rope>(module, "Rope")
      .def(nb::init<>())
      .def_rw("frequencies", &Rope::frequencies)
      .def_rw("long_frequencies", &Rope::long_frequencies)
      .def_rw("gain", &Rope::gain);
  nb::class_<Convolution>(module, "Convolution")
      .def(nb::init<>())
      .def_rw("taps", &Convolution::taps)
      .def_rw("weights", &Convolution::weights)
      .def_rw("bias", &Convolution::bias);
  nb::class_<typename M::Attention>(module, "Attention")
      .def(nb::init<>())
      .def_rw("heads", &M::Attention::heads)
      .def_rw("query_norm", &M::Attention::query_norm)
      .def_rw("key_norm", &M::Attention::key_norm)
      .def_rw("value_norm", &M::Attention::value_norm)
      .def_rw("rope", &M::Attention::rope)
      .def_rw("score_scale", &M::Attention::score_scale)
      .def_rw("window", &M::Attention::window)
      .def_rw("shared_layer", &M::Attention::shared_layer)
      .def_rw("gated", &M::Attention::gated)
      .def_rw("sinks", &M::Attention::sinks)
      .def_rw("temperature", &M::Attention::temperature)
      .def_rw("temperature_period", &M::Attention::temperature_period);
  nb::class_<typename M::DeltaNet>(module, "DeltaNet")
      .def(nb::init<>())
      .def_rw("key_heads", &M::DeltaNet::key_heads)
      .def_rw("key_size", &M::DeltaNet::key_size)
      .def_rw("value_heads", &M::DeltaNet::value_heads)
      .def_rw("value_size", &M::DeltaNet::value_size)
      .def_rw("tiled_heads", &M::DeltaNet::tiled_heads)
      .def_rw("convolution", &M::DeltaNet::convolution)
      .def_rw("query_norm", &M::DeltaNet::query_norm)
      .def_rw("key_norm", &M::DeltaNet::key_norm)
      .def_rw("output_norm", &M::DeltaNet::output_norm)
      .def_rw("decay_rates", &M::DeltaNet::decay_rates)
      .def_rw("step_biases", &M::DeltaNet::step_biases);
  nb::class_<typename M::GatedConvolution>(module, "GatedConvolution")
      .def(nb::init<>())
      .def_rw("convolution", &M::GatedConvolution::convolution);
}

template <class Ops>
void bind_layers(nb::module_& module) {
  using M = Model<Ops>;
  nb::class_<typename M::Mlp>(module, "Mlp").def(nb::init<>()).def_rw("up", &M::Mlp::up).def_rw("down", &M::Mlp::down);
  nb::class_<typename M::Experts>(module, "Experts")
      .def(nb::init<>())
      .def_rw("router", &M::Experts::router)
      .def_rw("mlps", &M::Experts::mlps)
      .def_rw("chosen", &M::Experts::chosen)
      .def_rw("renormalized", &M::Experts::renormalized)
      .def_rw("gains", &M::Experts::gains)
      .def_rw("shared_gate", &M::Experts::shared_gate)
      .def_rw("router_norm", &M::Experts::router_norm)
      .def_rw("input_norm", &M::Experts::input_norm)
      .def_rw("output_norm", &M::Experts::output_norm)
      .def_rw("mlp_output_norm", &M::Experts::mlp_output_norm);
  nb::class_<typename M::OwnEmbedding>(module, "OwnEmbedding")
      .def(nb::init<>())
      .def_rw("gate", &M::OwnEmbedding::gate)
      .def_rw("out", &M::OwnEmbedding::out)
      .def_rw("norm", &M::OwnEmbedding::norm);
  nb::class_<typename M::Layer>(module, "Layer")
      .def(nb::init<>())
      .def_rw("mixer_norm", &M::Layer::mixer_norm)
      .def_rw("after_mixer_norm", &M::Layer::after_mixer_norm)
      .def_rw("mixer_in", &M::Layer::mixer_in)
      .def_rw("mixer_out", &M::Layer::mixer_out)
      .def_rw("mixer", &M::Layer::mixer)
      .def_rw("mlp_norm", &M::Layer::mlp_norm)
      .def_rw("after_mlp_norm", &M::Layer::after_mlp_norm)
      .def_rw("mlp", &M::Layer::mlp)
      .def_rw("experts", &M::Layer::experts)
      .def_rw("own_embedding", &M::Layer::own_embedding)
      .def_rw("output_gain", &M::Layer::output_gain);
  nb::class_<typename M::LayerEmbeddings>(module, "LayerEmbeddings")
      .def(nb::init<>())
      .def_rw("table", &M::LayerEmbeddings::table)
      .def_rw("projection", &M::LayerEmbeddings::projection)
      .def_rw("norm", &M::LayerEmbeddings::norm)
      .def_rw("table_gain", &M::LayerEmbeddings::table_gain)
      .def_rw("projection_gain", &M::LayerEmbeddings::projection_gain);
  nb::class_<M>(module, "Model")
      .def(nb::init<>())
      .def_rw("width", &M::width)
      .def_rw("norm_first", &M::norm_first)
      .def_rw("activation", &M::activation)
      .def_rw("ropes", &M::ropes)
      .def_rw("embedding", &M::embedding)
      .def_rw("project_in", &M::project_in)
      .def_rw("project_out", &M::project_out)
      .def_rw("positions", &M::positions)
      .def_rw("position_offset", &M::position_offset)
      .def_rw("layer_embeddings", &M::layer_embeddings)
      .def_rw("layers", &M::layers)
      .def_rw("final_norm", &M::final_norm)
      .def_rw("head", &M::head)
      .def_rw("embedding_gain", &M::embedding_gain)
      .def_rw("branch_gain", &M::branch_gain)
      .def_rw("logit_gain", &M::logit_gain)
      .def_rw("logit_cap", &M::logit_cap);
}

template <class Ops>
void bind_model(nb::module_& module) {
  using namespace nb::literals;
  using Cache = typename Ops::Cache;
  nb::class_<Cache> cache_class(module, "KvCache");
  if constexpr (requires(Cache cache) { cache.first_guess; }) {
    cache_class.def(
        "guess_from",
        [](Cache& cache, Index position) {
          require(position >= 0, "a position can't be negative");
          cache.first_guess = position;
        },
        "position"_a);
  }
  cache_class.def_prop_ro("length", &Cache::length)
      .def_prop_ro("capacity", &Cache::capacity)
      .def_rw("is_long", &Cache::is_long)
      .def("can_truncate", &Cache::can_truncate, "length"_a)
      .def(
          "truncate",
          [](Cache& cache, Index length) {
            require(cache.can_truncate(length), "a cache can only be cut to what it still holds");
            cache.set_length(length);
          },
          "length"_a);
  nb::enum_<Activation>(module, "Activation")
      .value("SILU", Activation::kSilu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("GELU", Activation::kGelu)
      .value("RELU", Activation::kRelu)
      .value("CLAMPED_SILU", Activation::kClampedSilu);
  bind_mixers<Ops>(module);
  bind_layers<Ops>(module);
}

}  // namespace woq::bindings
