#include "base/os.h"

#include <cstdint>
#include <new>

#if !defined(WOQ_PORTABLE_OS) && (defined(__linux__) || defined(__APPLE__))
#define WOQ_POSIX
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#if defined(WOQ_POSIX) && defined(__linux__)
#define WOQ_LINUX
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#elif defined(WOQ_POSIX)
#include <sys/sysctl.h>
#endif

namespace woq::os {

#ifdef WOQ_LINUX

void* allocate_large(size_t bytes) {
  void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t before = (kHugePage - reinterpret_cast<uintptr_t>(mapped) % kHugePage) % kHugePage;
  char* data = static_cast<char*>(mapped) + before;
  if (before != 0) munmap(mapped, before);
  munmap(data + (bytes + page - 1) / page * page, kHugePage - before);
  madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

void free_large(void* data, size_t bytes) { munmap(data, bytes); }

#else

void* allocate_large(size_t bytes) { return ::operator new(bytes, std::align_val_t{64}); }
void free_large(void* data, size_t /*bytes*/) { ::operator delete(data, std::align_val_t{64}); }

#endif

void* find_loaded_symbol([[maybe_unused]] const char* name) {
#ifdef WOQ_POSIX
  return dlsym(RTLD_DEFAULT, name);
#else
  return nullptr;
#endif
}

void on_fork_in_child([[maybe_unused]] void (*handler)()) {
#ifdef WOQ_POSIX
  pthread_atfork(nullptr, nullptr, handler);
#endif
}

bool request_amx() {
#if defined(WOQ_LINUX) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#elif defined(_WIN32)
  return true;
#else
  return false;
#endif
}

std::vector<std::string_view> arm_features() {
  std::vector<std::string_view> names;
#if defined(WOQ_LINUX) && defined(__aarch64__)
  if ((getauxval(AT_HWCAP) >> 20 & 1U) != 0) names.emplace_back("ASIMDDP");
  if ((getauxval(AT_HWCAP2) >> 13 & 1U) != 0) names.emplace_back("I8MM");
#elif defined(WOQ_POSIX) && defined(__aarch64__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  if (has("hw.optional.arm.FEAT_DotProd")) names.emplace_back("ASIMDDP");
  if (has("hw.optional.arm.FEAT_I8MM")) names.emplace_back("I8MM");
#endif
  return names;
}

void confine([[maybe_unused]] std::thread& thread, [[maybe_unused]] std::span<const int> cpus) {
#ifdef WOQ_LINUX
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  pthread_setaffinity_np(thread.native_handle(), sizeof set, &set);
#endif
}

}  // namespace woq::os
