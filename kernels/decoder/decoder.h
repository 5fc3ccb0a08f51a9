// The decoder's loop over layers. All arithmetic and all memory belong to the back end, `Ops`.
#pragma once

#include <algorithm>
#include <numbers>

#include "base/function_ref.h"
#include "decoder/model.h"

namespace woq {

// The widest row of each workspace.
struct Widths {
  Index wide = 0;    // the most outputs of the first linear in any mixer or MLP
  Index branch = 0;  // the most inputs of the last linear in any mixer or MLP

  template <class Ops>
  explicit Widths(const Model<Ops>& model) {
    const auto cover = [&](const auto& first, const auto& last) {
      wide = std::max(wide, first ? first->outputs() : 0);
      branch = std::max(branch, last ? last->inputs() : 0);
    };
    cover(model.layer_embeddings.projection, model.layers.front().own_embedding.out);
    for (const auto& layer : model.layers) {
      cover(layer.mixer_in, layer.mixer_out);
      cover(layer.mlp.up, layer.mlp.down);
    }
  }
};

template <class Ops>
class Decoder {
 public:
  using Cache = typename Ops::Cache;

  // New tokens for one sequence. The last `wanted` of them give outputs.
  struct Request {
    Cache* cache;
    std::span<const int32_t> tokens;
    Index wanted;
  };

  // A callback that receives [rows, width] values in the back end's memory: each layer's input and its mixer's output,
  // then the last layer's output.
  using Trace = FunctionRef<void(const float* values, Index rows, Index width)>;

  Decoder(Model<Ops> model, Ops ops)
      : model_(std::move(model)),
        ops_(std::move(ops)),
        chunk_rows_(chunk_rows(model_)),
        stream_(ops_.workspace(chunk_rows_ * model_.width)),
        normed_(ops_.workspace(chunk_rows_ * std::max(model_.width, model_.embedding->inputs()))),
        wide_(ops_.workspace(chunk_rows_ * Widths(model_).wide)),
        branch_(ops_.workspace(chunk_rows_ * Widths(model_).branch)),
        output_(ops_.workspace(chunk_rows_ * model_.width)) {
    if (const auto& table = model_.layer_embeddings.table) embeddings_ = ops_.workspace(chunk_rows_ * table->inputs());
    segments_.reserve(chunk_rows_);
    for (auto* list : {&tokens_, &positions_, &are_long_, &wanted_}) list->reserve(chunk_rows_);
  }

  [[nodiscard]] const Model<Ops>& model() const { return model_; }
  Ops& ops() { return ops_; }

  // Appends the tokens to their caches, and writes the final hidden state of each wanted token to `hidden`. Requests
  // share chunks without padding, and no row's result depends on its neighbours.
  void forward(std::span<const Request> requests, float* hidden, FunctionRef<void()> between_chunks,
               const Trace* trace = nullptr) {
    clear_chunk();
    for (const Request& request : requests) {
      const Index count = std::ssize(request.tokens);
      for (Index i = 0; i < count; ++i) {
        if (std::ssize(tokens_) == chunk_rows_) {
          hidden += run_chunk(hidden, trace) * model_.head->inputs();
          clear_chunk();
          between_chunks();
        }
        const Index row = std::ssize(tokens_);
        if (i == 0 || row == 0) segments_.push_back({request.cache, row, 0, request.cache->length()});
        positions_.push_back(static_cast<int32_t>(segments_.back().first_position + segments_.back().rows++));
        tokens_.push_back(request.tokens[i]);
        are_long_.push_back(request.cache->is_long ? 1 : 0);
        if (i >= count - request.wanted) wanted_.push_back(static_cast<int32_t>(row));
      }
    }
    if (!tokens_.empty()) run_chunk(hidden, trace);
  }

  void logits(const float* hidden, Index rows, float* out) {
    ops_.linear(*model_.head, hidden, rows, out);
    if (model_.logit_gain != 1) ops_.scale(model_.logit_gain, rows * model_.head->outputs(), out);
    if (model_.logit_cap != 0) ops_.cap(model_.logit_cap, rows * model_.head->outputs(), out);
  }

 private:
  using Layer = typename Model<Ops>::Layer;
  using Norm = typename Model<Ops>::Norm;

  void clear_chunk() {
    segments_.clear();
    for (auto* list : {&tokens_, &positions_, &are_long_, &wanted_}) list->clear();
  }

  // Runs the current chunk through every layer, and returns how many rows it wrote to `hidden`.
  Index run_chunk(float* hidden, const Trace* trace) {
    Index rows = std::ssize(tokens_);
    embed(rows);
    for (Index index = 0; index < std::ssize(model_.layers); ++index) {
      const Layer& layer = model_.layers[index];
      if (trace != nullptr) (*trace)(stream_, rows, model_.width);
      ops_.linear(*layer.mixer_in, branch_input(layer.mixer_norm, rows), rows, wide_);
      ops_.mix(layer, index, segments_, wide_, branch_);
      if (trace != nullptr) (*trace)(branch_, rows, layer.mixer_out->inputs());
      if (&layer == &model_.layers.back()) rows = keep_wanted_rows(layer);  // nothing later reads the others
      add_branch(*layer.mixer_out, layer.after_mixer_norm, rows);
      if (!model_.norm_first) ops_.norm(*layer.mixer_norm, stream_, rows, stream_);
      feed_forward(layer, rows);
      if (!model_.norm_first) ops_.norm(*layer.mlp_norm, stream_, rows, stream_);
      if (embeddings_ != nullptr) add_own_embedding(layer, index, rows);
      if (layer.output_gain != 1) ops_.scale(layer.output_gain, rows * model_.width, stream_);
    }
    if (trace != nullptr) (*trace)(stream_, rows, model_.width);
    for (const Segment<Cache>& segment : segments_) segment.cache->set_length(segment.first_position + segment.rows);

    if (model_.final_norm) ops_.norm(*model_.final_norm, stream_, rows, stream_);
    if (model_.project_out) ops_.linear(*model_.project_out, stream_, rows, normed_);
    ops_.read(model_.project_out ? normed_ : stream_, rows * model_.head->inputs(), hidden);
    return rows;
  }

  void embed(Index rows) {
    ops_.look_up(*model_.embedding, tokens_, 0, model_.project_in ? normed_ : stream_);
    if (model_.project_in) ops_.linear(*model_.project_in, normed_, rows, stream_);
    if (model_.embedding_gain != 1) ops_.scale(model_.embedding_gain, rows * model_.width, stream_);
    if (model_.positions) {
      ops_.look_up(*model_.positions, positions_, model_.position_offset, normed_);
      ops_.add(normed_, 1, rows * model_.width, stream_);
    }
    if (embeddings_ != nullptr) embed_for_layers(rows);
    ops_.set_rotations(model_.ropes, positions_, are_long_);
  }

  void embed_for_layers(Index rows) {
    const auto& own = model_.layer_embeddings;
    const Index count = rows * own.table->inputs();
    ops_.linear(*own.projection, stream_, rows, embeddings_);
    ops_.scale(own.projection_gain, count, embeddings_);
    ops_.norm(*own.norm, embeddings_, count / own.norm->width(), embeddings_);
    ops_.look_up(*own.table, tokens_, 0, wide_);
    ops_.add(wide_, own.table_gain, count, embeddings_);
    ops_.scale(std::numbers::sqrt2_v<float> / 2, count, embeddings_);
  }

  Index keep_wanted_rows(const Layer& layer) {
    ops_.keep_rows(wanted_, model_.width, stream_);
    ops_.keep_rows(wanted_, layer.mixer_out->inputs(), branch_);
    if (embeddings_ != nullptr) ops_.keep_rows(wanted_, model_.layer_embeddings.table->inputs(), embeddings_);
    return std::ssize(wanted_);
  }

  // Writes the input of the MLP's last linear to `branch_`.
  void activate_mlp(const typename Model<Ops>::Mlp& mlp, const float* x, Index rows) {
    if constexpr (Ops::kHasGatedLinear) {
      if (mlp.gated() && mlp.up->can_gate()) return ops_.gated_linear(*mlp.up, model_.activation, x, rows, branch_);
    }
    ops_.linear(*mlp.up, x, rows, wide_);
    const Index inner = mlp.down->inputs();
    ops_.activate(model_.activation, {wide_, mlp.up->outputs()},
                  {mlp.gated() ? wide_ + inner : nullptr, mlp.up->outputs()}, rows, inner, branch_);
  }

  void feed_forward(const Layer& layer, Index rows) {
    const float* x = branch_input(layer.mlp_norm, rows);
    if (layer.mlp.up) activate_mlp(layer.mlp, x, rows);
    if (!layer.experts.router) return add_branch(*layer.mlp.down, layer.after_mlp_norm, rows);
    if constexpr (Ops::kHasExperts) {
      if (layer.mlp.up) ops_.linear(*layer.mlp.down, branch_, rows, output_);
      if (layer.experts.input_norm) {
        add_experts_apart(layer.experts, rows);
      } else {
        ops_.choose_experts(layer.experts, x, rows);
        ops_.run_experts(layer.experts, model_.activation, x, rows, output_);
      }
      add_output(layer.after_mlp_norm, rows);
    }
  }

  void add_experts_apart(const typename Model<Ops>::Experts& experts, Index rows) {
    ops_.norm(*experts.mlp_output_norm, output_, rows, output_);
    ops_.choose_experts(experts, branch_input(experts.router_norm, rows), rows);
    ops_.run_experts(experts, model_.activation, branch_input(experts.input_norm, rows), rows, normed_);
    ops_.norm(*experts.output_norm, normed_, rows, normed_);
    ops_.add(normed_, 1, rows * model_.width, output_);
  }

  void add_own_embedding(const Layer& layer, Index index, Index rows) {
    const auto& own = layer.own_embedding;
    const Index size = own.gate->outputs();
    ops_.linear(*own.gate, stream_, rows, wide_);
    ops_.activate(model_.activation, {wide_, size}, {embeddings_ + index * size, size * std::ssize(model_.layers)},
                  rows, size, branch_);
    add_branch(*own.out, own.norm, rows);
  }

  const float* branch_input(const Norm& norm, Index rows) {
    if (!model_.norm_first || !norm) return stream_;
    ops_.norm(*norm, stream_, rows, normed_);
    return normed_;
  }

  void add_branch(const typename Ops::Linear& linear, const Norm& after, Index rows) {
    if (!after && model_.branch_gain == 1) return ops_.linear(linear, branch_, rows, stream_, /*accumulate=*/true);
    ops_.linear(linear, branch_, rows, output_);
    add_output(after, rows);
  }

  void add_output(const Norm& after, Index rows) {
    if (after) ops_.norm(*after, output_, rows, output_);
    ops_.add(output_, model_.branch_gain, rows * model_.width, stream_);
  }

  Model<Ops> model_;
  Ops ops_;
  Index chunk_rows_;
  float *stream_, *normed_, *wide_, *branch_, *output_;
  float* embeddings_ = nullptr;  // [rows][layer][size]
  std::vector<Segment<Cache>> segments_;
  std::vector<int32_t> tokens_, positions_, are_long_, wanted_;
};

}  // namespace woq
