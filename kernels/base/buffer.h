#pragma once

#include <memory>
#include <new>

#include "base/numeric.h"
#include "base/os.h"

namespace woq {

// Uninitialized memory, aligned to a cache line. It grows and never shrinks.
class Buffer {
 public:
  // Returns room for `count` values. Growing discards the contents.
  template <class T = std::byte>
  T* reserve(Index count) {
    const size_t bytes = static_cast<size_t>(count) * sizeof(T);
    if (!data_ || bytes > data_.get_deleter().bytes) {
      data_.reset();
      data_ = {bytes >= kLarge ? os::allocate_large(bytes) : ::operator new(bytes, kCacheLine), Free{bytes}};
    }
    return data<T>();
  }

  template <class T = std::byte>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr std::align_val_t kCacheLine{64};
  static constexpr size_t kLarge = os::kHugePage;

  struct Free {
    size_t bytes;
    void operator()(void* data) const {
      bytes >= kLarge ? os::free_large(data, bytes) : ::operator delete(data, kCacheLine);
    }
  };

  std::unique_ptr<void, Free> data_{nullptr, Free{}};
};

}  // namespace woq
