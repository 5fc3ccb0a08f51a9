// Causal attention over KV caches.
//
// Keys are taken in chunks at fixed positions. Each chunk gives a softmax of its own, in fp32, and these are merged in
// order. So a token's result is the same in decoding and in prefill, and on any number of threads.
#pragma once

#include "base/thread_team.h"
#include "decoder/model.h"
#include "ops/kv_cache.h"

namespace woq {

struct AttentionJob {
  Heads heads;
  Index layer;                                 // the layer whose keys and values are read
  Index window;                                // the sliding window, or 0 for none
  std::span<const float> sinks;                // one for each head, or empty
  std::span<const Segment<KvCache>> segments;  // their own keys and values are in the caches already
  Rows queries;                                // already multiplied by the score scale
  float* out;                                  // [rows, query_width]
};

void attend(const AttentionJob& job, const RowOps& ops, const ThreadTeam& team);

}  // namespace woq
