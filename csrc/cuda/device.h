// Everything that only nvcc can compile. tests/twin/cuda/device.h has the same interface for the host compiler.
//
// A kernel is a struct with a `Shared` type and `operator()(block, shared)`, which runs a sequence of phases. Threads
// exist only inside a phase, and all of a block's threads finish it before any starts the next. Code between phases
// cannot depend on the thread, so no barrier can diverge. What a thread keeps for a later phase is a `PerThread`.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/launch.h"

#define JD_DEVICE __device__ __forceinline__
#define JD_DEVICE_CALL static __device__ __noinline__
#define JD_UNROLL _Pragma("unroll")

namespace jax_deform::cuda {

template <class Body>
JD_DEVICE void Phase(const Body& body) {
  body(static_cast<int>(threadIdx.x));
  __syncthreads();
}

template <class T>
struct PerThread {
  JD_DEVICE T& operator[](int /*thread*/) { return value; }
  T value;
};

// `pointer` must have the alignment of `Wide`.
template <class Wide, class T>
JD_DEVICE Wide& As(T* pointer) {
  return *reinterpret_cast<Wide*>(pointer);
}

template <class Real>
JD_DEVICE void AtomicAdd(Real* total, Real value) {
  atomicAdd(total, value);
}

JD_DEVICE float FromBFloat16(uint16_t bits) { return __bfloat162float(__ushort_as_bfloat16(bits)); }
JD_DEVICE float FromFloat16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
JD_DEVICE uint16_t ToBFloat16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }
JD_DEVICE uint16_t ToFloat16(float value) { return __half_as_ushort(__float2half_rn(value)); }

inline void Check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string(action) + " failed with " + cudaGetErrorName(error) + ": " +
                           cudaGetErrorString(error));
}

// Without __grid_constant__, indexing an array in `kernel` would give every thread a copy of all of it.
template <class Kernel>
__global__ void __launch_bounds__(kThreads) Run(const __grid_constant__ Kernel kernel, int64_t first_block) {
  __shared__ typename Kernel::Shared shared;
  kernel(first_block + blockIdx.x, shared);
}

template <class Kernel>
void Launch(Stream stream, int64_t blocks, const Kernel& kernel) {
  static_assert(kFitsEveryCard<Kernel>);
  constexpr int64_t kMaxGrid = INT32_MAX;
  for (int64_t first = 0; first < blocks; first += kMaxGrid) {
    Run<<<static_cast<unsigned>(std::min(blocks - first, kMaxGrid)), kThreads, 0, stream>>>(kernel, first);
    Check(cudaGetLastError(), "a CUDA kernel's launch");
  }
}

inline void Zero(Stream stream, void* data, int64_t bytes) {
  if (bytes == 0) return;
  cudaMemsetAsync(data, 0, bytes, stream);
  Check(cudaGetLastError(), "cudaMemsetAsync");  // Reading the error also keeps it from failing the next call.
}

inline void Copy(Stream stream, void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
  Check(cudaGetLastError(), "cudaMemcpyAsync");
}

}  // namespace jax_deform::cuda
