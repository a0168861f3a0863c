// Cuts the workspace into arrays. An arena without a workspace only counts the bytes. So one piece of code both sizes
// the workspace and lays it out.
#pragma once

#include <cstdint>

#include "common/buffer.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace jax_deform::cpu {

constexpr int64_t kCacheLine = 64;

class Arena {
 public:
  Arena() = default;
  explicit Arena(Workspace workspace) : base_(static_cast<char*>(workspace.data)), capacity_(workspace.bytes) {
    ASAN_POISON_MEMORY_REGION(base_, capacity_);
  }
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { ASAN_UNPOISON_MEMORY_REGION(base_, base_ ? capacity_ : 0); }

  int64_t used() const { return used_; }

  // The array is aligned to a cache line, and is null if `count` is 0. A gap follows it, in which AddressSanitizer sees
  // an overrun.
  template <class T>
  T* Take(int64_t count) {
    if (count == 0) return nullptr;
    const int64_t start = used_, bytes = count * int64_t{sizeof(T)};
    used_ += RoundUp(bytes, kCacheLine) + 2 * kCacheLine;
    Require(used_ <= capacity_, "the workspace needs at least ", used_, " bytes, but has ", capacity_);
    if (base_ == nullptr) return nullptr;
    char* array = base_ + start + -reinterpret_cast<uintptr_t>(base_) % kCacheLine;
    ASAN_UNPOISON_MEMORY_REGION(array, bytes);
    return reinterpret_cast<T*>(array);
  }

 private:
  char* base_ = nullptr;
  int64_t capacity_ = INT64_MAX, used_ = 0;
};

// Pads a row to an odd number of cache lines, so that consecutive rows do not compete for the same sets of the cache.
template <class T>
constexpr int64_t PaddedRow(int64_t count) {
  constexpr int64_t line = kCacheLine / sizeof(T);
  return (CeilDiv(count, line) | 1) * line;
}

}  // namespace jax_deform::cpu
