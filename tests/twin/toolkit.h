// The part of CUDA's language and runtime that the kernels use, for the host compiler.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "grid.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

namespace jax_deform::twin {

template <class T>
T* Aligned(T* pointer) {
  if (reinterpret_cast<uintptr_t>(pointer) % sizeof(T) != 0) Fail("misaligned address");
  return pointer;
}

template <class To, class From>
To SameBits(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof from < sizeof to ? sizeof from : sizeof to);
  return to;
}

}  // namespace jax_deform::twin

inline void __syncthreads(int line = __builtin_LINE()) { jax_deform::twin::WaitForBlock(line); }
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) { jax_deform::twin::WaitForWarp(mask, line); }
inline void __threadfence() {}

// A type of its own, so that a shuffle's `width`, which the twin lacks, does not compile.
struct SourceLine {
  explicit SourceLine(int number) : number(number) {}
  int number;
};

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, SourceLine line = SourceLine(__builtin_LINE())) {
  using namespace jax_deform::twin;
  return SameBits<T>(Exchange(mask, SameBits<uint64_t>(value), lane, line.number));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, SourceLine line = SourceLine(__builtin_LINE())) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance, line);
}

template <class T>
T atomicAdd(T* total, T value) {
  return std::exchange(*jax_deform::twin::Aligned(total), *total + value);
}

template <class T>
T atomicCAS(T* place, T expected, T value) {
  return std::exchange(*jax_deform::twin::Aligned(place), *place == expected ? value : *place);
}

template <class T>
T __ldg(const T* pointer) {
  jax_deform::twin::ReadOnlySlot(pointer) = pointer;
  return *jax_deform::twin::Aligned(pointer);
}

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<__uint128_t>(a) * b >> 64; }
inline float __uint_as_float(uint32_t bits) { return jax_deform::twin::SameBits<float>(bits); }
inline uint32_t __float_as_uint(float value) { return jax_deform::twin::SameBits<uint32_t>(value); }

// The twin throws where the runtime would return an error, but for the one error that a test can ask for.
enum cudaError_t { cudaSuccess, cudaErrorNoKernelImageForDevice };
enum cudaMemcpyKind { cudaMemcpyDeviceToDevice };

inline cudaError_t cudaGetLastError() {
  return jax_deform::twin::controls.wrong_card ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}
inline const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaSuccess ? "cudaSuccess" : "cudaErrorNoKernelImageForDevice";
}
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess ? "no error" : "no kernel image";
}

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, CUstream_st* stream) {
  jax_deform::twin::Queue(stream, "a memset");
  std::memset(to, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, CUstream_st* stream) {
  jax_deform::twin::Queue(stream, "a copy");
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
