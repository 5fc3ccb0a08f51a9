#pragma once

#include <string_view>

namespace woq {

// Whether the CPU and the operating system support all these features. Names are separated by spaces, and are
// those that Kubernetes' node-feature-discovery uses.
bool cpu_has(std::string_view features);

}  // namespace woq
