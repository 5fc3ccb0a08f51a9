// Causal attention over KV caches.
//
// Keys go in chunks at fixed positions. Each chunk gives a softmax of its own, in fp32, and these are merged in
// order. So the result is the same whether a token came alone or in a prefill, and whichever threads ran it.
#pragma once

#include "base/thread_team.h"
#include "decoder/model.h"
#include "ops/kv_cache.h"

namespace woq {

struct AttentionJob {
  Heads heads;
  Index layer;                                 // whose keys and values it reads
  Index window;                                // 0 for none
  std::span<const float> sinks;                // for each head, or none
  std::span<const Segment<KvCache>> segments;  // their own keys and values are in the caches already
  Rows queries;                                // scaled
  float* out;                                  // [rows, query_width]
};

void attend(const AttentionJob& job, const RowOps& ops, const ThreadTeam& team);

}  // namespace woq
