// The CUDA kernels and handlers as a host library. This folder comes first on the include path, so its cuda/device.h
// replaces the real one. One translation unit compiles fastest.
#include "cuda/device.h"
#include "xla/ffi/api/ffi.h"

namespace jax_deform::twin {
std::atomic<bool> hand_out_default_stream{false};
}

// XLA's CPU client has no stream to give.
template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<jax_deform::cuda::Stream>> {
  using Type = jax_deform::cuda::Stream;

  template <class... Unused>
  static std::optional<Type> Decode(Unused&&...) {
    return jax_deform::twin::hand_out_default_stream ? nullptr : &jax_deform::twin::xla_stream;
  }
};

#include "common/batch.cc"
#include "common/geometry.cc"
#include "common/sampling.cc"
#include "cuda/atomic_scatter.cu"
#include "cuda/forward.cu"
#include "cuda/handlers.cc"
#include "cuda/radix_sort.cu"
#include "cuda/sample_gradients.cu"
#include "cuda/sorted_scatter.cu"

extern "C" {
void twin_set_order(int seed) { jax_deform::twin::order_seed = seed; }
void twin_hand_out_default_stream(int enabled) { jax_deform::twin::hand_out_default_stream = enabled; }
int twin_take_busiest_thread() { return static_cast<int>(jax_deform::twin::busiest_thread.exchange(0)); }
}
