// Every call to the operating system. Each has a portable fallback, which WOQ_PORTABLE_OS forces.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

namespace woq::os {

constexpr size_t kHugePage = size_t{2} << 20;

// Allocates a large block, on huge pages if the system has them. It bypasses the heap, which long-lived weights would
// fragment around the temporary buffers that loading frees. Throws std::bad_alloc.
void* allocate_large(size_t bytes);
void free_large(void* data, size_t bytes);

// Returns the address of a function in a library that this process has already loaded, or null.
void* find_loaded_symbol(const char* name);

// Calls `handler` in the child after every fork, on systems that have fork.
void on_fork_in_child(void (*handler)());

// Asks for permission to use AMX's registers, which may be refused.
bool request_amx();

// Returns which of the features ASIMDDP and I8MM this Arm CPU has.
std::vector<std::string_view> arm_features();

// Sets a thread's CPU affinity. This is only a hint: failures are ignored.
void confine(std::thread& thread, std::span<const int> cpus);

}  // namespace woq::os
