// Kernels whose threads do not cooperate.
#pragma once

#include "common/host_device.h"
#include "cuda/device.h"

namespace jax_deform::cuda {

template <class Body>
struct ForEachKernel {
  struct Shared {};

  Body body;
  int64_t count;

  JD_DEVICE void operator()(int64_t block, Shared&) const {
    Phase([&](int thread) {
      const int64_t index = block * kThreads + thread;
      if (index < count) body(index);
    });
  }
};

// Calls `body(index)` on the device for every index below `count`.
template <class Body>
void ForEach(Stream stream, int64_t count, const Body& body) {
  Launch(stream, CeilDiv<int64_t>(count, kThreads), ForEachKernel<Body>{body, count});
}

}  // namespace jax_deform::cuda
