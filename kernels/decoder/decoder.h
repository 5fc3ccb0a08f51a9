// The layer loop. It never touches a number: all arithmetic, and all memory, belong to `Ops`.
#pragma once

#include <algorithm>

#include "base/function_ref.h"
#include "decoder/model.h"

namespace woq {

// Rows that pass through the layers together. This bounds the workspace, whatever the context.
constexpr Index kChunkRows = 256;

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

  // Sees [rows, width] values in the back end's memory: for each layer its input and its attention's output,
  // then the last layer's output.
  using Trace = FunctionRef<void(const float* values, Index rows, Index width)>;

  Decoder(Model<Ops> model, Ops ops)
      : model_(std::move(model)),
        ops_(std::move(ops)),
        stream_(ops_.workspace(kChunkRows * model_.shape.width)),
        normed_(ops_.workspace(kChunkRows * std::max(model_.shape.width, model_.embedding->inputs()))),
        wide_(ops_.workspace(kChunkRows * std::max(model_.shape.qkv_width(), 2 * model_.shape.mlp_width))),
        branch_(ops_.workspace(kChunkRows * std::max(model_.shape.query_width(), model_.shape.mlp_width))) {
    segments_.reserve(kChunkRows);
    for (auto* list : {&tokens_, &positions_, &wanted_}) list->reserve(kChunkRows);
  }

  [[nodiscard]] const Model<Ops>& model() const { return model_; }
  Ops& ops() { return ops_; }

  // Appends the tokens to their caches, and writes the head's input for each wanted one to `hidden`. Requests
  // share chunks without padding, and no row's result depends on its neighbours.
  void forward(std::span<const Request> requests, float* hidden, FunctionRef<void()> between_chunks,
               const Trace* trace = nullptr) {
    clear_chunk();
    for (const Request& request : requests) {
      const Index count = std::ssize(request.tokens);
      for (Index i = 0; i < count; ++i) {
        if (std::ssize(tokens_) == kChunkRows) {
          hidden += run_chunk(hidden, trace) * model_.head->inputs();
          clear_chunk();
          between_chunks();
        }
        const Index row = std::ssize(tokens_);
        if (i == 0 || row == 0) segments_.push_back({request.cache, row, 0, request.cache->length()});
        positions_.push_back(static_cast<int32_t>(segments_.back().first_position + segments_.back().rows++));
        tokens_.push_back(request.tokens[i]);
        if (i >= count - request.wanted) wanted_.push_back(static_cast<int32_t>(row));
      }
    }
    if (!tokens_.empty()) run_chunk(hidden, trace);
  }

  void logits(const float* hidden, Index rows, float* out) { ops_.linear(*model_.head, hidden, rows, out); }

 private:
  using Layer = typename Model<Ops>::Layer;

  void clear_chunk() {
    segments_.clear();
    for (auto* list : {&tokens_, &positions_, &wanted_}) list->clear();
  }

  // Returns how many rows it wrote.
  Index run_chunk(float* hidden, const Trace* trace) {
    const Shape& shape = model_.shape;
    Index rows = std::ssize(tokens_);
    embed(rows);
    for (Index index = 0; index < std::ssize(model_.layers); ++index) {
      const Layer& layer = model_.layers[index];
      if (trace != nullptr) (*trace)(stream_, rows, shape.width);
      ops_.linear(*layer.qkv, branch_input(layer.attention_norm, rows), rows, wide_);
      ops_.attend(model_, index, segments_, wide_, branch_);
      if (trace != nullptr) (*trace)(branch_, rows, shape.query_width());
      if (&layer == &model_.layers.back()) {  // nothing later reads the other rows
        ops_.keep_rows(wanted_, shape.width, stream_);
        ops_.keep_rows(wanted_, shape.query_width(), branch_);
        rows = std::ssize(wanted_);
      }
      add_branch(*layer.attention_out, layer.attention_norm, rows);
      ops_.linear(*layer.up, branch_input(layer.mlp_norm, rows), rows, wide_);
      ops_.activate(model_.activation, model_.gated, wide_, rows, shape.mlp_width, branch_);
      add_branch(*layer.down, layer.mlp_norm, rows);
    }
    if (trace != nullptr) (*trace)(stream_, rows, shape.width);
    for (const Segment<Cache>& segment : segments_) segment.cache->set_length(segment.first_position + segment.rows);

    if (model_.final_norm) ops_.norm(*model_.final_norm, stream_, rows, stream_);
    if (model_.project_out) ops_.linear(*model_.project_out, stream_, rows, normed_);
    ops_.read(model_.project_out ? normed_ : stream_, rows * model_.head->inputs(), hidden);
    return rows;
  }

  void embed(Index rows) {
    ops_.look_up(*model_.embedding, tokens_, 0, model_.project_in ? normed_ : stream_);
    if (model_.project_in) ops_.linear(*model_.project_in, normed_, rows, stream_);
    if (model_.positions) {
      ops_.look_up(*model_.positions, positions_, model_.position_offset, normed_);
      ops_.add(normed_, rows * model_.shape.width, stream_);
    }
    ops_.set_rotations(model_.rope_frequencies, model_.rope_gain, positions_);
  }

  const float* branch_input(const typename Model<Ops>::Norm& norm, Index rows) {
    if (!model_.norm_first) return stream_;
    ops_.norm(*norm, stream_, rows, normed_);
    return normed_;
  }

  void add_branch(const typename Ops::Linear& linear, const typename Model<Ops>::Norm& norm, Index rows) {
    ops_.linear(linear, branch_, rows, stream_, /*accumulate=*/true);
    if (!model_.norm_first) ops_.norm(*norm, stream_, rows, stream_);
  }

  Model<Ops> model_;
  Ops ops_;
  float *stream_, *normed_, *wide_, *branch_;
  std::vector<Segment<Cache>> segments_;
  std::vector<int32_t> tokens_, positions_, wanted_;
};

}  // namespace woq
