#include "ops/attention.h"

#include <algorithm>
#include <cmath>

namespace woq {
namespace {

constexpr Index kChunk = kKeyChunk;
constexpr Index kBlockRows = 48;   // queries that share a pass over the keys
constexpr Index kMergedAlone = 2;  // up to this many chunks, one thread merges faster than a parallel loop
constexpr Index kSplitBelow = 4;   // with fewer blocks per thread, the chunks of keys are split among threads too

// The queries of some tokens, for all the heads that share one KV head. Each chunk of keys is one small GEMM with them.
struct Block {
  const Segment<KvCache>* segment;
  Index first_token, tokens;  // within the segment
  Index kv_head;
};

// A softmax-weighted sum of values for each query, not yet divided by its total. The caller owns the memory.
struct Partial {
  float* data;
  Index stride;  // the padded head size, then kPanel more, of which two hold the peak and the total

  [[nodiscard]] float* row(Index index) const { return data + index * stride; }
  [[nodiscard]] float& peak(Index index) const { return row(index)[stride - 2]; }
  [[nodiscard]] float& total(Index index) const { return row(index)[stride - 1]; }
};

class Attention {
 public:
  Attention(const AttentionJob& job, const RowOps& ops)
      : job_(job),
        ops_(ops),
        size_(job.heads.size),
        group_(job.heads.queries / job.heads.keys),
        stride_(round_up(size_, kPanel) + kPanel),
        block_tokens_(std::max(Index{1}, kBlockRows / group_)) {}

  [[nodiscard]] Index blocks() const {
    Index count = 0;
    for (const auto& segment : job_.segments) count += ceil_div(segment.rows, block_tokens_);
    return count * job_.heads.keys;
  }

  // Blocks are ordered by head, so that each thread's range has both early tokens, which are cheap, and late ones.
  [[nodiscard]] Block block(Index index, Index count) const {
    const Index for_each_head = std::max(Index{1}, count / job_.heads.keys);
    Index left = index % for_each_head;
    const Segment<KvCache>* segment = job_.segments.data();
    for (; left >= ceil_div(segment->rows, block_tokens_); ++segment) left -= ceil_div(segment->rows, block_tokens_);
    return {segment, left * block_tokens_, std::min(block_tokens_, segment->rows - left * block_tokens_),
            index / for_each_head};
  }

  [[nodiscard]] Index first_chunk(const Block& block) const { return first_visible(position(block, 0)) / kChunk; }
  [[nodiscard]] static Index end_chunk(const Block& block) { return position(block, block.tokens - 1) / kChunk + 1; }
  [[nodiscard]] Index partial_floats(Index tokens) const { return tokens * group_ * stride_; }
  [[nodiscard]] Partial partial_at(float* data) const { return {data, stride_}; }

  void attend_chunk(const Block& block, Index chunk, Partial out) const {
    thread_local Buffer scratch;
    const Index rows = block.tokens * group_;
    auto* scores = scratch.reserve<float>(block_tokens_ * group_ * (kChunk + size_));
    float* queries = scores + rows * kChunk;
    for (Index token = 0; token < block.tokens; ++token) {
      std::copy_n(job_.queries.row(row_of(block, token)) + block.kv_head * group_ * size_, group_ * size_,
                  queries + token * group_ * size_);
    }
    const KvCache& cache = *block.segment->cache;
    const LayerFormat& format = cache.format()[job_.layer];
    const Index start = chunk * kChunk;
    const Index count = std::min(kChunk, position(block, block.tokens - 1) + 1 - start);
    const Index line_bytes = kPanel * size_of(format.type);
    const std::byte* keys =
        cache.keys(job_.layer, block.kv_head) + format.slot(start) / kPanel * format.key_panel_bytes();
    const std::byte* values = cache.values(job_.layer, block.kv_head) + format.slot(start) * format.value_bytes();
    const Index to_next_keys = keys - values + kChunk / kPanel * format.key_panel_bytes();
    ops_.dense({queries, size_, rows, size_, keys, format.type, ceil_div(count, kPanel), format.key_panel_bytes(),
                line_bytes, scores, kChunk, values - keys});
    const auto scales = cache.scales(job_.layer, block.kv_head);
    const Index scaled = std::clamp(std::ssize(scales) - format.slot(start), Index{0}, count);
    float key_scales[kChunk];
    float value_scales[kChunk];
    for (Index i = 0; i < scaled; ++i) {
      key_scales[i] = scales[format.slot(start) + i].key;
      value_scales[i] = scales[format.slot(start) + i].value;
    }
    for (Index row = 0; row < rows; ++row) {
      const Index own = position(block, row / group_);
      const Index begin = std::clamp(first_visible(own) - start, Index{0}, count);
      const Index end = std::clamp(own + 1 - start, begin, count);
      float* line = scores + row * kChunk;
      const Index scaled_end = std::min(end, scaled);
      for (Index i = begin; i < scaled_end; ++i) line[i] *= key_scales[i];
      const Softmax softmax = begin < end ? ops_.exponentiate(line + begin, end - begin) : Softmax{0, 0};
      for (Index i = begin; i < scaled_end; ++i) line[i] *= value_scales[i];
      std::fill(line, line + begin, 0.0F);
      std::fill(line + end, line + count, 0.0F);
      out.peak(row) = softmax.peak;
      out.total(row) = softmax.total;
    }
    ops_.dense({scores, kChunk, rows, count, values, format.type, ceil_div(size_, kPanel), line_bytes,
                format.value_bytes(), out.data, stride_, to_next_keys});
  }

  // Merges the next chunk's softmax into the running one. A total of 0 marks a query that sees no key of a chunk.
  void merge(const Block& block, Partial next, Partial into) const {
    for (Index row = 0; row < block.tokens * group_; ++row) {
      if (next.total(row) == 0) continue;
      if (into.total(row) == 0) {
        std::copy_n(next.row(row), stride_, into.row(row));
        continue;
      }
      const float peak = std::max(into.peak(row), next.peak(row));
      const float old_weight = exponential(into.peak(row) - peak);
      const float new_weight = exponential(next.peak(row) - peak);
      for (Index i = 0; i < size_; ++i)
        into.row(row)[i] = into.row(row)[i] * old_weight + next.row(row)[i] * new_weight;
      into.peak(row) = peak;
      into.total(row) = into.total(row) * old_weight + next.total(row) * new_weight;
    }
  }

  void finish(const Block& block, Partial sums) const {
    for (Index row = 0; row < block.tokens * group_; ++row) {
      const Index head = block.kv_head * group_ + row % group_;
      float* to = job_.out + row_of(block, row / group_) * job_.heads.query_width() + head * size_;
      const float sink = job_.sinks.empty() ? 0 : exponential(smaller(job_.sinks[head] - sums.peak(row), 88.0F));
      const float factor = 1 / (sums.total(row) + sink);
      for (Index i = 0; i < size_; ++i) to[i] = sums.row(row)[i] * factor;
    }
  }

  void attend_block(const Block& block) const {
    thread_local Buffer scratch;
    auto* data = scratch.reserve<float>(2 * partial_floats(block_tokens_));
    const Partial sums = partial_at(data);
    const Partial next = partial_at(data + partial_floats(block_tokens_));
    attend_chunk(block, first_chunk(block), sums);
    for (Index chunk = first_chunk(block) + 1; chunk < end_chunk(block); ++chunk) {
      attend_chunk(block, chunk, next);
      merge(block, next, sums);
    }
    finish(block, sums);
  }

 private:
  static Index position(const Block& block, Index token) {
    return block.segment->first_position + block.first_token + token;
  }
  static Index row_of(const Block& block, Index token) { return block.segment->first_row + block.first_token + token; }
  [[nodiscard]] Index first_visible(Index own) const {
    return job_.window == 0 ? 0 : std::max(Index{0}, own + 1 - job_.window);
  }

  const AttentionJob& job_;
  const RowOps& ops_;
  Index size_, group_, stride_, block_tokens_;
};

// Attends for a single token of a single sequence, with every chunk of every head as a parallel item.
void attend_split(const Attention& attention, Index blocks, const ThreadTeam& team) {
  thread_local Buffer partials;
  const Block any = attention.block(0, blocks);
  const Index first = attention.first_chunk(any);
  const Index chunks = Attention::end_chunk(any) - first;
  const Index floats = attention.partial_floats(1);
  auto* data = partials.reserve<float>(blocks * ceil_div(any.segment->cache->capacity(), kChunk) * floats);
  team.for_each(blocks * chunks, [&](Index item) {
    attention.attend_chunk(attention.block(item / chunks, blocks), first + item % chunks,
                           attention.partial_at(data + item * floats));
  });
  (chunks > kMergedAlone ? team : ThreadTeam(1)).for_each(blocks, [&](Index index) {
    const Block block = attention.block(index, blocks);
    const Partial sums = attention.partial_at(data + index * chunks * floats);
    for (Index chunk = 1; chunk < chunks; ++chunk)
      attention.merge(block, attention.partial_at(sums.data + chunk * floats), sums);
    attention.finish(block, sums);
  });
}

}  // namespace

void attend(const AttentionJob& job, const RowOps& ops, const ThreadTeam& team) {
  const Attention attention(job, ops);
  const Index blocks = attention.blocks();
  if (job.segments.size() == 1 && job.segments[0].rows == 1 && blocks < kSplitBelow * team.threads()) {
    attend_split(attention, blocks, team);
  } else {
    team.for_each(blocks, [&](Index index) { attention.attend_block(attention.block(index, blocks)); });
  }
}

}  // namespace woq
