#pragma once

#include <memory>
#include <new>

#include "base/numeric.h"
#include "base/os.h"

namespace woq {

// Uninitialized memory on a cache line's boundary. It grows and never shrinks.
class Buffer {
 public:
  // Room for `count` values. Growing discards the contents.
  template <class T = std::byte>
  T* reserve(Index count) {
    const size_t bytes = static_cast<size_t>(count) * sizeof(T);
    if (bytes > capacity_) {
      data_.reset();
      capacity_ = 0;
      const std::align_val_t alignment{bytes >= kHugePage ? kHugePage : kCacheLine};
      data_ = {::operator new(bytes, alignment), Free{alignment}};
      capacity_ = bytes;
      if (bytes >= kHugePage) os::advise_huge_pages(data_.get(), bytes);
    }
    return data<T>();
  }

  template <class T = std::byte>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr size_t kCacheLine = 64;
  static constexpr size_t kHugePage = size_t{2} << 20;

  struct Free {
    std::align_val_t alignment;
    void operator()(void* data) const { ::operator delete(data, alignment); }
  };

  std::unique_ptr<void, Free> data_{nullptr, Free{}};
  size_t capacity_ = 0;
};

}  // namespace woq
