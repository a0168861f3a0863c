#pragma once

// Marks a function that both the CPU and the CUDA kernels use. Such a function is always inlined, so that the linker
// cannot hand a copy that was compiled for one instruction set to a caller that was compiled for another.
#ifdef __CUDACC__
#define JD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define JD_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace jax_deform {

template <class Int>
JD_HOST_DEVICE constexpr Int CeilDiv(Int a, Int b) {
  return (a + b - 1) / b;
}

template <class Int>
JD_HOST_DEVICE constexpr Int RoundUp(Int a, Int b) {
  return CeilDiv(a, b) * b;
}

}  // namespace jax_deform
