#pragma once

#include <string_view>

namespace woq {

// Whether the CPU and the operating system support all these features. Names are separated by spaces, and are
// those that Kubernetes' node-feature-discovery uses.
bool cpu_has(std::string_view features);

// The software model of the instruction sets counts as AMD's, so that the kernels for those CPUs are tested everywhere.
bool cpu_is_amd();

// Whether a core reads memory fastest as one sequential stream. Against three streams, that gives a third more on
// Zen 5, and a sixth less on Zen 3. The software model says no, so that several streams are tested on every machine.
bool cpu_prefers_one_stream();

}  // namespace woq
