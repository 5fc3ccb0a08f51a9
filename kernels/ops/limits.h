// What this machine can do at best, to hold the kernels against. Each figure is the best of several tries.
#pragma once

#include "base/thread_team.h"
#include "cpu/kernel.h"

namespace woq {

// Operations a second of a kernel's multiplying instruction. 0 for plain C++, which has none of its own.
double arithmetic_limit(const GemmKernel& kernel, const ThreadTeam& team);

// Bytes a second, reading `bytes` of random data from memory.
double bandwidth_limit(Index bytes, const ThreadTeam& team);

}  // namespace woq
