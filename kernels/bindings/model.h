// What the decoder's bindings share, whichever its back end.
#pragma once

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/arguments.h"
#include "decoder/decoder.h"

namespace woq::bindings {

template <class Cache>
using PythonRequests = std::vector<std::tuple<std::shared_ptr<Cache>, std::vector<int32_t>, Index>>;

// What Decoder::Trace saw.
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

// Checks `given`, and fills `requests` with views of it. Returns how many rows are wanted.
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

template <class Ops>
void bind_model(nb::module_& module) {
  using namespace nb::literals;
  using Cache = typename Ops::Cache;
  nb::class_<Cache>(module, "KvCache")
      .def_prop_ro("length", &Cache::length)
      .def_prop_ro("capacity", &Cache::capacity)
      .def(
          "truncate",
          [](Cache& cache, Index length) {
            require(length >= 0 && length <= cache.length(), "a cache can only be cut to what it holds");
            cache.set_length(length);
          },
          "length"_a);
  using L = typename Model<Ops>::Linear;
  using N = typename Model<Ops>::Norm;
  nb::class_<typename Model<Ops>::Layer>(module, "Layer")
      .def(nb::init<N, L, N, N, float, Index, L, N, L, L>(), "attention_norm"_a, "qkv"_a, "query_norm"_a.none(),
           "key_norm"_a.none(), "score_scale"_a, "window"_a, "attention_out"_a, "mlp_norm"_a, "up"_a, "down"_a);
  nb::class_<Shape>(module, "Shape")
      .def(nb::init<Index, Index, Index, Index, Index>(), "width"_a, "heads"_a, "kv_heads"_a, "head_size"_a,
           "mlp_width"_a);
  nb::enum_<Activation>(module, "Activation")
      .value("SILU", Activation::kSilu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("GELU", Activation::kGelu)
      .value("RELU", Activation::kRelu);
  nb::class_<Model<Ops>>(module, "Model")
      .def(nb::init<Shape, bool, Activation, bool, std::vector<float>, float, L, L, L, L, Index,
                    std::vector<typename Model<Ops>::Layer>, N, L>(),
           "shape"_a, "norm_first"_a, "activation"_a, "gated"_a, "rope_frequencies"_a, "rope_gain"_a, "embedding"_a,
           "project_in"_a.none(), "project_out"_a.none(), "positions"_a.none(), "position_offset"_a, "layers"_a,
           "final_norm"_a.none(), "head"_a);
}

}  // namespace woq::bindings
