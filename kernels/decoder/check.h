#pragma once

#include <stdexcept>
#include <string>

#include "decoder/model.h"

namespace woq {

// Throws std::invalid_argument unless every weight has the shape that the layer loop will assume.
template <class Ops>
void check_model(const Model<Ops>& model) {
  const auto require = [](bool condition, const std::string& what) {
    if (!condition) throw std::invalid_argument(what + " is missing or has the wrong shape");
  };
  const auto is = [](const auto& linear, Index outputs, Index inputs) {
    return linear && linear->outputs() == outputs && linear->inputs() == inputs;
  };
  const auto absent_or = [](const auto& norm, Index width) { return !norm || norm->width() == width; };
  const Shape& shape = model.shape;
  for (const Index size : {shape.width, shape.heads, shape.kv_heads, shape.head_size, shape.mlp_width}) {
    require(size > 0 && size <= Index{1} << 20, "a size in the config");
  }
  require(shape.heads % shape.kv_heads == 0 && !model.layers.empty(), "the number of KV heads or of layers");
  require(model.rope_frequencies.empty() || 2 * std::ssize(model.rope_frequencies) == shape.head_size, "RoPE's table");
  require(model.embedding && model.embedding->outputs() > 0, "the embedding");
  const Index outer = model.embedding->inputs();
  require(is(model.head, model.embedding->outputs(), outer), "the head");
  require(model.project_in ? is(model.project_in, shape.width, outer) : outer == shape.width, "the embedding");
  require(model.project_out ? is(model.project_out, outer, shape.width) : outer == shape.width, "the head");
  require(!model.positions || (model.positions->inputs() == shape.width && model.position_offset >= 0),
          "the position table");
  require(absent_or(model.final_norm, shape.width), "the final norm");
  for (size_t index = 0; index < model.layers.size(); ++index) {
    const auto& layer = model.layers[index];
    const std::string in_layer = " of layer " + std::to_string(index);
    require(layer.attention_norm && absent_or(layer.attention_norm, shape.width) && layer.mlp_norm &&
                absent_or(layer.mlp_norm, shape.width) && absent_or(layer.query_norm, shape.head_size) &&
                absent_or(layer.key_norm, shape.head_size),
            "a norm" + in_layer);
    require(is(layer.qkv, shape.qkv_width(), shape.width) &&
                is(layer.attention_out, shape.width, shape.query_width()) && layer.window >= 0,
            "an attention weight" + in_layer);
    require(is(layer.up, (model.gated ? 2 : 1) * shape.mlp_width, shape.width) &&
                is(layer.down, shape.width, shape.mlp_width),
            "an MLP weight" + in_layer);
  }
}

}  // namespace woq
