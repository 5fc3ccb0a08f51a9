// A decoder-only transformer as data. No model family is named here: woqtool/families/ fills this in.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "cpu/kernel.h"

namespace woq {

struct Heads {
  Index queries = 0, keys = 0, size = 0;

  bool operator==(const Heads&) const = default;
  [[nodiscard]] Index query_width() const { return queries * size; }
  [[nodiscard]] Index key_width() const { return keys * size; }
};

// With h frequencies, RoPE rotates dimension i of a head with dimension h + i. Dimensions from 2h on are unchanged.
struct Rope {
  std::vector<float> frequencies;
  std::vector<float> long_frequencies;  // LongRoPE's, for a cache with `is_long` set; empty if they are the same
  float gain = 1;
};

// A causal depthwise convolution.
struct Convolution {
  Index taps = 0;
  std::vector<float> weights;  // [tap][channel], with the oldest input's tap first
  std::vector<float> bias;     // one for each channel

  [[nodiscard]] Index channels() const { return std::ssize(bias); }
  [[nodiscard]] Index history_floats() const { return (taps - 1) * channels(); }
};

// `Ops` is a back end, which has its own types for weights and caches. A null weight means that the step is skipped. A
// mixer is the part of a layer that mixes tokens: attention, or a recurrent replacement for it.
template <class Ops>
struct Model {
  using Linear = std::shared_ptr<const typename Ops::Linear>;
  using Norm = std::shared_ptr<const typename Ops::Norm>;

  // The input is the queries, then the keys and values unless another layer's are shared, then any gate.
  struct Attention {
    Heads heads;
    Norm query_norm, key_norm, value_norm;  // applied to each head, or to all at once if wider than a head
    Index rope = -1;                        // an index into `ropes`, or -1 for no RoPE
    float score_scale = 1;
    Index window = 0;          // how many positions a query sees, its own included; 0 for all
    Index shared_layer = -1;   // the earlier layer whose keys and values this one reads, or -1
    bool gated = false;        // whether the output is multiplied by the sigmoid of a gate
    std::vector<float> sinks;  // attention sinks: each head's score for a key with no value; may be empty
    // Queries are multiplied by 1 + temperature * ln(1 + floor(position / temperature_period)).
    float temperature = 0;
    Index temperature_period = 1;

    [[nodiscard]] Index inputs() const {
      return (gated ? 2 : 1) * heads.query_width() + (shared_layer < 0 ? 2 * heads.key_width() : 0);
    }
    [[nodiscard]] Index outputs() const { return heads.query_width(); }
  };

  // The gated delta rule of Yang et al. 2024. The input is the queries, keys and values, which are convolved, then the
  // output's gate, then each value head's update strength (beta) and time step.
  struct DeltaNet {
    Index key_heads = 0, key_size = 0, value_heads = 0, value_size = 0;
    // Whether consecutive value heads take the key heads in turn, as in a GGUF. Otherwise they share one.
    bool tiled_heads = false;
    Convolution convolution;
    Norm query_norm, key_norm, output_norm;  // applied to each head
    std::vector<float> decay_rates, step_biases;

    [[nodiscard]] Index inputs() const { return convolution.channels() + outputs() + 2 * value_heads; }
    [[nodiscard]] Index outputs() const { return value_heads * value_size; }
    [[nodiscard]] Index head_floats() const { return key_size * round_up(value_size, kDeltaStrip); }
  };

  // The input is a gate that applies before the convolution, a gate that applies after it, and the values.
  struct GatedConvolution {
    Convolution convolution;

    [[nodiscard]] Index inputs() const { return 3 * outputs(); }
    [[nodiscard]] Index outputs() const { return convolution.channels(); }
  };

  struct Mlp {
    Linear up;  // in a gated MLP, the gate projection's outputs and then the up projection's
    Linear down;

    [[nodiscard]] bool gated() const { return up->outputs() == 2 * down->inputs(); }
  };

  struct Experts {
    Linear router;
    std::vector<Mlp> mlps;
    Index chosen = 0;
    bool renormalized = true;  // whether the softmax is over the chosen experts, rather than over all
    std::vector<float> gains;  // one for each expert, or empty
    Linear shared_gate;        // has one output, whose sigmoid weights the layer's own MLP (the shared expert)
    // If these are set instead, the experts and the layer's MLP are parallel branches, each with its own norms.
    Norm router_norm, input_norm, output_norm, mlp_output_norm;
  };

  // A third residual branch, which is multiplied by this layer's part of the token's per-layer embeddings.
  struct OwnEmbedding {
    Linear gate, out;
    Norm norm;
  };

  struct Layer {
    Norm mixer_norm, after_mixer_norm;
    Linear mixer_in, mixer_out;
    std::variant<Attention, DeltaNet, GatedConvolution> mixer;
    Norm mlp_norm, after_mlp_norm;
    Mlp mlp;  // runs beside the experts, if the layer has both
    Experts experts;
    OwnEmbedding own_embedding;
    float output_gain = 1;
  };

  // Per-layer embeddings, which are (norm(projection * projection_gain) + table * table_gain) / sqrt(2).
  struct LayerEmbeddings {
    Linear table, projection;
    Norm norm;
    float table_gain = 1, projection_gain = 1;
  };

  Index width = 0;         // the width of the residual stream
  bool norm_first = true;  // true for pre-norm, false for a norm after each sum with the residual
  Activation activation = Activation::kSilu;
  std::vector<Rope> ropes;
  Linear embedding;
  Linear project_in, project_out;  // set if the embedding is narrower than the residual stream
  Linear positions;                // learned position embeddings
  Index position_offset = 0;
  LayerEmbeddings layer_embeddings;
  std::vector<Layer> layers;
  Norm final_norm;
  Linear head;
  float embedding_gain = 1, branch_gain = 1, logit_gain = 1;
  float logit_cap = 0;  // logits become cap * tanh(logit / cap), unless it is 0
};

// Rows that lie `stride` floats apart.
struct Rows {
  const float* data;
  Index stride;

  [[nodiscard]] const float* row(Index index) const { return data == nullptr ? nullptr : data + index * stride; }
};

// Consecutive tokens of one sequence, within the rows that the decoder is working on.
template <class Cache>
struct Segment {
  Cache* cache;
  Index first_row, rows;
  Index first_position;
};

// How many rows pass through the layers together. This bounds the workspace, whatever the context length.
constexpr Index kChunkRows = 256;

// A model with experts takes larger chunks, since each expert gets few rows and its weights are read once per chunk.
template <class Ops>
Index chunk_rows(const Model<Ops>& model) {
  const bool has_experts = std::ranges::any_of(model.layers, [](const auto& layer) { return !!layer.experts.router; });
  return has_experts ? 2 * kChunkRows : kChunkRows;
}

}  // namespace woq
