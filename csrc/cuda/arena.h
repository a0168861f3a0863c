// Hands out pieces of the workspace that XLA allocated.
#pragma once

#include <cstdint>

#include "common/buffer.h"

namespace jax_deform::cuda {

class Arena {
 public:
  explicit Arena(Workspace workspace) : workspace_(workspace) {}

  template <class T>
  T* Take(int64_t count) {
    const auto base = reinterpret_cast<uintptr_t>(workspace_.data);
    const int64_t start = RoundUp(base + used_, kAlignment) - base;
    used_ = start + count * static_cast<int64_t>(sizeof(T));
    Require(used_ <= workspace_.bytes, "the workspace must have at least ", used_, " bytes, got ", workspace_.bytes);
    return reinterpret_cast<T*>(base + start);
  }

 private:
  static constexpr uintptr_t kAlignment = 128;  // a cache line

  Workspace workspace_;
  int64_t used_ = 0;
};

}  // namespace jax_deform::cuda
