// A decoder-only transformer as data. No model family is named here: woqtool/engine/families.py fills this in.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cpu/kernel.h"

namespace woq {

struct Shape {
  Index width;  // of the residual stream
  Index heads, kv_heads, head_size;
  Index mlp_width;

  [[nodiscard]] Index query_width() const { return heads * head_size; }
  [[nodiscard]] Index qkv_width() const { return (heads + 2 * kv_heads) * head_size; }
};

// `Ops` is a back end, which has its own types for weights and caches. A null weight is a step that the model lacks.
template <class Ops>
struct Model {
  using Linear = std::shared_ptr<const typename Ops::Linear>;
  using Norm = std::shared_ptr<const typename Ops::Norm>;

  struct Layer {
    Norm attention_norm;
    Linear qkv;
    Norm query_norm, key_norm;  // over each head
    float score_scale;
    Index window;  // how many positions a query sees, its own included; 0 for all
    Linear attention_out;
    Norm mlp_norm;
    Linear up;  // if gated: the gate's outputs, then those that it gates
    Linear down;
  };

  Shape shape;
  bool norm_first;  // before each branch, or else after its sum with the residual
  Activation activation;
  bool gated;
  std::vector<float> rope_frequencies;  // head_size / 2, or none
  float rope_gain;
  Linear embedding;
  Linear project_in, project_out;  // where the embedding is narrower than the stream
  Linear positions;                // a learned table
  Index position_offset;
  std::vector<Layer> layers;
  Norm final_norm;
  Linear head;
};

// Consecutive tokens of one sequence, within the rows that the decoder is working on.
template <class Cache>
struct Segment {
  Cache* cache;
  Index first_row, rows;
  Index first_position;
};

}  // namespace woq
