#include "base/os.h"

#include <cstdint>

#if !defined(WOQ_PORTABLE_OS) && (defined(__linux__) || defined(__APPLE__))
#define WOQ_POSIX
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif
#if defined(WOQ_POSIX) && defined(__linux__)
#define WOQ_LINUX
#endif

namespace woq::os {

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef WOQ_LINUX
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t skip = (page - reinterpret_cast<uintptr_t>(data) % page) % page;
  if (bytes > skip + page) madvise(static_cast<char*>(data) + skip, (bytes - skip) / page * page, MADV_HUGEPAGE);
#endif
}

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

}  // namespace woq::os
