// Hands out pieces of a workspace.
#pragma once

#include <cstdint>

#include "common/buffer.h"

namespace jax_deform::cuda {

class Arena {
 public:
  static constexpr uintptr_t kAlignment = 256;  // CUB's, and more than any load's. A piece may waste this much.

  // `planned_bytes` is the pass's bound on all that it will take.
  Arena(Workspace workspace, int64_t planned_bytes)
      : start_(reinterpret_cast<uintptr_t>(workspace.data)), next_(start_), end_(start_ + planned_bytes) {
    Require(planned_bytes <= workspace.bytes, "the workspace must have at least ", planned_bytes, " bytes, got ",
            workspace.bytes);
  }

  // From the start of the workspace, with the gaps between pieces.
  size_t bytes_taken() const { return next_ - start_; }

  template <class T>
  T* Take(int64_t count) {
    const uintptr_t start = RoundUp(next_, kAlignment);
    next_ = start + count * sizeof(T);
    if (next_ > end_) throw std::logic_error("a pass took more workspace than it asked for");
    return reinterpret_cast<T*>(start);
  }

 private:
  uintptr_t start_, next_, end_;
};

}  // namespace jax_deform::cuda
