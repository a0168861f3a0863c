// Hands out pieces of a workspace whose size has been checked.
#pragma once

#include <cstdint>

#include "common/buffer.h"

namespace jax_deform::cuda {

class Arena {
 public:
  static constexpr uintptr_t kAlignment = 256;  // CUB's, and more than any load's. A piece may waste this much.

  explicit Arena(Workspace workspace)
      : next_(reinterpret_cast<uintptr_t>(workspace.data)), end_(next_ + workspace.bytes) {}

  template <class T>
  T* Take(int64_t count) {
    const uintptr_t start = RoundUp(next_, kAlignment);
    next_ = start + count * sizeof(T);
    if (next_ > end_) throw std::logic_error("a pass took more workspace than it asked for");
    return reinterpret_cast<T*>(start);
  }

 private:
  uintptr_t next_, end_;
};

}  // namespace jax_deform::cuda
