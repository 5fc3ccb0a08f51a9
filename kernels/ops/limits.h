// Measures this machine's peak speeds, to compare the kernels with. Each figure is the best of several tries.
#pragma once

#include "base/thread_team.h"
#include "cpu/kernel.h"

namespace woq {

// Returns the operations per second of a kernel's multiply instruction, or 0 for the scalar kernels, which have none.
double arithmetic_limit(const GemmKernel& kernel, const ThreadTeam& team);

// Returns the bytes per second that a plain loop sustains in reading `bytes` of random data from memory.
double bandwidth_limit(Index bytes, const ThreadTeam& team);

}  // namespace woq
