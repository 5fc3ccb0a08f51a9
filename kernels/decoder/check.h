#pragma once

#include <stdexcept>
#include <string>

#include "decoder/model.h"

namespace woq {

// Throws std::invalid_argument unless every weight has the shape that the layer loop will assume.
template <class Ops>
class ModelCheck {
 public:
  explicit ModelCheck(const Model<Ops>& model) : model_(model) {}

  void run() {
    const Index width = model_.width;
    require(are_sizes({width}) && !model_.layers.empty(), "the width or the number of layers");
    for (const Rope& rope : model_.ropes) {
      const size_t others = rope.long_frequencies.size();
      require(!rope.frequencies.empty() && (others == 0 || others == rope.frequencies.size()), "RoPE's table");
    }
    require(model_.embedding && model_.embedding->outputs() > 0, "the embedding");
    const Index outer = model_.embedding->inputs();
    require(is(model_.head, model_.embedding->outputs(), outer), "the head");
    require(model_.project_in ? is(model_.project_in, width, outer) : outer == width, "the embedding");
    require(model_.project_out ? is(model_.project_out, outer, width) : outer == width, "the head");
    require(!model_.positions || (model_.positions->inputs() == width && model_.position_offset >= 0),
            "the position table");
    require(absent_or(model_.final_norm, width), "the final norm");
    if (const auto& own = model_.layer_embeddings; own.table) {
      const Index all = own.norm ? own.norm->width() * std::ssize(model_.layers) : 0;
      require(is(own.table, model_.embedding->outputs(), all) && is(own.projection, all, width), "a second embedding");
    }
    for (index_ = 0; index_ < std::ssize(model_.layers); ++index_) check_layer(model_.layers[index_]);
  }

 private:
  using M = Model<Ops>;

  void require(bool condition, const std::string& what) const {
    const std::string place = index_ < 0 ? "" : " of layer " + std::to_string(index_);
    if (!condition) throw std::invalid_argument(what + place + " is missing or has the wrong shape");
  }
  static bool is(const typename M::Linear& linear, Index outputs, Index inputs) {
    return linear && linear->outputs() == outputs && linear->inputs() == inputs;
  }
  static bool absent_or(const typename M::Norm& norm, Index width) { return !norm || norm->width() == width; }
  static bool are_sizes(std::initializer_list<Index> sizes) {
    return std::ranges::all_of(sizes, [](Index size) { return size > 0 && size <= Index{1} << 20; });
  }

  void check_layer(const typename M::Layer& layer) const {
    const Index width = model_.width;
    for (const auto& norm : {layer.mixer_norm, layer.after_mixer_norm, layer.mlp_norm, layer.after_mlp_norm}) {
      require(absent_or(norm, width) && (model_.norm_first || (layer.mixer_norm && layer.mlp_norm)), "a norm");
    }
    const auto check_mixer = [&](const auto& mixer) {
      check(mixer);
      require(is(layer.mixer_in, mixer.inputs(), width) && is(layer.mixer_out, width, mixer.outputs()),
              "an attention weight");
    };
    std::visit(check_mixer, layer.mixer);
    const auto& experts = layer.experts;
    if (experts.router) {
      const Index count = std::ssize(experts.mlps);
      require(is(experts.router, count, width) && experts.chosen > 0 && experts.chosen <= count, "the router");
      for (const auto& mlp : experts.mlps) check(mlp);
      const bool is_apart = !!experts.input_norm;
      for (const auto& norm : {experts.router_norm, experts.input_norm, experts.output_norm, experts.mlp_output_norm}) {
        require(absent_or(norm, width) && !!norm == is_apart && (!is_apart || layer.mlp.up), "a norm of the experts");
      }
      require(layer.mlp.up && !is_apart ? is(experts.shared_gate, 1, width) : !experts.shared_gate, "the shared gate");
      require(experts.gains.empty() || std::ssize(experts.gains) == count, "the experts' gains");
    }
    if (layer.mlp.up || !experts.router) check(layer.mlp);
    if (const auto& own = layer.own_embedding; model_.layer_embeddings.table) {
      const Index size = model_.layer_embeddings.norm->width();
      require(is(own.gate, size, width) && is(own.out, width, size) && absent_or(own.norm, width), "an embedding");
    }
  }

  void check(const typename M::Mlp& mlp) const {
    const Index inner = mlp.down ? mlp.down->inputs() : 0;
    require(
        is(mlp.down, model_.width, inner) && (is(mlp.up, inner, model_.width) || is(mlp.up, 2 * inner, model_.width)),
        "an MLP weight");
  }

  void check(const typename M::Attention& attention) const {
    const Heads& heads = attention.heads;
    require(are_sizes({heads.queries, heads.keys, heads.size, attention.temperature_period}) &&
                heads.queries % heads.keys == 0 && attention.window >= 0,
            "a size in the config");
    require((absent_or(attention.query_norm, heads.size) || absent_or(attention.query_norm, heads.query_width())) &&
                (absent_or(attention.key_norm, heads.size) || absent_or(attention.key_norm, heads.key_width())) &&
                absent_or(attention.value_norm, heads.size),
            "a norm");
    require(attention.rope < 0 || (attention.rope < std::ssize(model_.ropes) &&
                                   2 * std::ssize(model_.ropes[attention.rope].frequencies) <= heads.size),
            "RoPE's table");
    require(attention.sinks.empty() || std::ssize(attention.sinks) == heads.queries, "a sink");
    if (const Index shared = attention.shared_layer; shared >= 0) {
      const auto* other = shared < index_ ? std::get_if<typename M::Attention>(&model_.layers[shared].mixer) : nullptr;
      require(other != nullptr && other->shared_layer < 0 && other->heads == heads && other->window == attention.window,
              "the source of the keys");
    }
  }

  void check(const typename M::DeltaNet& net) const {
    require(are_sizes({net.key_heads, net.key_size, net.value_heads, net.value_size}) &&
                net.value_heads % net.key_heads == 0 && std::ssize(net.decay_rates) == net.value_heads &&
                std::ssize(net.step_biases) == net.value_heads &&
                net.convolution.channels() == 2 * net.key_heads * net.key_size + net.outputs(),
            "a size in the config");
    require(net.query_norm && net.key_norm && net.output_norm && net.query_norm->width() == net.key_size &&
                net.key_norm->width() == net.key_size && net.output_norm->width() == net.value_size,
            "a norm");
    check(net.convolution);
  }

  void check(const typename M::GatedConvolution& mixer) const { check(mixer.convolution); }

  void check(const Convolution& convolution) const {
    require(are_sizes({convolution.taps, convolution.channels()}) &&
                std::ssize(convolution.weights) == convolution.taps * convolution.channels(),
            "the convolution");
  }

  const M& model_;
  Index index_ = -1;
};

template <class Ops>
void check_model(const Model<Ops>& model) {
  ModelCheck<Ops>(model).run();
}

}  // namespace woq
