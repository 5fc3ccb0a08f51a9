// Every call to the operating system. Each has a portable fallback, which WOQ_PORTABLE_OS forces.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

namespace woq::os {

constexpr size_t kHugePage = size_t{2} << 20;

// A large block, on huge pages where there are any. It bypasses the heap, where weights that stay would fence in
// the holes that loading them leaves. Throws std::bad_alloc.
void* allocate_large(size_t bytes);
void free_large(void* data, size_t bytes);

// The address of a function in a library that this process has already loaded, or null.
void* find_loaded_symbol(const char* name);

// Calls `handler` in the child after every fork, where there is such a thing.
void on_fork_in_child(void (*handler)());

// Asks for permission to use AMX's registers, which may be refused.
bool request_amx();

// Of ASIMDDP and I8MM, those that this Arm CPU has.
std::vector<std::string_view> arm_features();

// Keeps a thread to these CPUs. Only a hint.
void confine(std::thread& thread, std::span<const int> cpus);

}  // namespace woq::os
