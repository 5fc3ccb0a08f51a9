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

// With h frequencies, dimension i of a head turns with dimension h + i, and those from 2h on stay.
struct Rope {
  std::vector<float> frequencies;
  std::vector<float> long_frequencies;  // for a sequence that is marked long. None if they are the same
  float gain = 1;
};

// Causal, and over each channel alone.
struct Convolution {
  Index taps = 0;
  std::vector<float> weights;  // [tap][channel], from the oldest input's
  std::vector<float> bias;     // one for each channel

  [[nodiscard]] Index channels() const { return std::ssize(bias); }
  [[nodiscard]] Index history_floats() const { return (taps - 1) * channels(); }
};

// `Ops` is a back end, which has its own types for weights and caches. A null weight is a step that the model lacks.
template <class Ops>
struct Model {
  using Linear = std::shared_ptr<const typename Ops::Linear>;
  using Norm = std::shared_ptr<const typename Ops::Norm>;

  // Its input is the queries, the keys and values unless they are another layer's, and then any gate.
  struct Attention {
    Heads heads;
    Norm query_norm, key_norm, value_norm;  // over each head, or if they are wider, over all
    Index rope = -1;                        // among the model's, if it has one
    float score_scale = 1;
    Index window = 0;          // how many positions a query sees, its own included; 0 for all
    Index shared_layer = -1;   // the earlier one whose keys and values it reads
    bool gated = false;        // its output is multiplied by a sigmoid
    std::vector<float> sinks;  // for each head, the score of a key without a value. Or none
    // Queries grow by 1 + temperature * ln(1 + position / temperature_period), the quotient rounded down.
    float temperature = 0;
    Index temperature_period = 1;

    [[nodiscard]] Index inputs() const {
      return (gated ? 2 : 1) * heads.query_width() + (shared_layer < 0 ? 2 * heads.key_width() : 0);
    }
    [[nodiscard]] Index outputs() const { return heads.query_width(); }
  };

  // The gated delta rule of Yang et al. 2024. Its input is the queries, keys and values, which are convolved, then the
  // output's gate, and for each value head a strength and a step.
  struct DeltaNet {
    Index key_heads = 0, key_size = 0, value_heads = 0, value_size = 0;
    Convolution convolution;
    Norm query_norm, key_norm, output_norm;  // over each head
    std::vector<float> decay_rates, step_biases;

    [[nodiscard]] Index inputs() const { return convolution.channels() + outputs() + 2 * value_heads; }
    [[nodiscard]] Index outputs() const { return value_heads * value_size; }
    [[nodiscard]] Index head_floats() const { return key_size * round_up(value_size, kDeltaStrip); }
  };

  // Its input is a gate before the convolution, a gate after it, and the values.
  struct GatedConvolution {
    Convolution convolution;

    [[nodiscard]] Index inputs() const { return 3 * outputs(); }
    [[nodiscard]] Index outputs() const { return convolution.channels(); }
  };

  struct Mlp {
    Linear up;  // if it is twice as wide as `down` takes: the gate's outputs, then those that it gates
    Linear down;

    [[nodiscard]] bool gated() const { return up->outputs() == 2 * down->inputs(); }
  };

  struct Experts {
    Linear router;
    std::vector<Mlp> mlps;
    Index chosen = 0;
    bool renormalized = true;  // the softmax is over the chosen ones, and not over all
    std::vector<float> gains;  // one for each expert, or none
    Linear shared_gate;        // of one output, whose sigmoid weighs the layer's own MLP
    // Or else the experts and that MLP are two branches from the stream, each with its own norms.
    Norm router_norm, input_norm, output_norm, mlp_output_norm;
  };

  // A third branch, which the layer's part of the token's embeddings gates.
  struct OwnEmbedding {
    Linear gate, out;
    Norm norm;
  };

  struct Layer {
    Norm mixer_norm, after_mixer_norm;
    Linear mixer_in, mixer_out;
    std::variant<Attention, DeltaNet, GatedConvolution> mixer;
    Norm mlp_norm, after_mlp_norm;
    Mlp mlp;  // beside any experts
    Experts experts;
    OwnEmbedding own_embedding;
    float output_gain = 1;
  };

  // The embeddings for all layers are (norm(projection * projection_gain) + table * table_gain) / sqrt(2).
  struct LayerEmbeddings {
    Linear table, projection;
    Norm norm;
    float table_gain = 1, projection_gain = 1;
  };

  Index width = 0;         // of the residual stream
  bool norm_first = true;  // before each branch, or else after its sum with the residual
  Activation activation = Activation::kSilu;
  std::vector<Rope> ropes;
  Linear embedding;
  Linear project_in, project_out;  // where the embedding is narrower than the stream
  Linear positions;                // a learned table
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

// Rows that pass through the layers together. This bounds the workspace, whatever the context.
constexpr Index kChunkRows = 256;

// Each expert gets few of them, and its weights are read once for all those.
template <class Ops>
Index chunk_rows(const Model<Ops>& model) {
  const bool has_experts = std::ranges::any_of(model.layers, [](const auto& layer) { return !!layer.experts.router; });
  return has_experts ? 2 * kChunkRows : kChunkRows;
}

}  // namespace woq
