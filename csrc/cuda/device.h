// All that the kernels take from the CUDA toolkit comes through this header. tests/twin/cuda/device.h stands in for it
// under the host compiler, so an intrinsic that a kernel starts to use must be given a meaning there.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/stream.h"

#define JD_DEVICE __device__ __forceinline__
#define JD_DEVICE_CALL static __device__ __noinline__
#define JD_UNROLL _Pragma("unroll")
#define JD_UNROLL_BY_4 _Pragma("unroll 4")
#define JD_NO_UNROLL _Pragma("unroll 1")

namespace jax_deform::cuda {

// One launch numbers its windows in 31 bits.
constexpr int64_t MaxWindowsPerLaunch() { return INT32_MAX; }

// The block's one `__shared__` variable of this type.
template <class T>
JD_DEVICE T& Shared() {
  __shared__ T variable;
  return variable;
}

// `pointer` must have the alignment of `Wide`.
template <class Wide, class T>
JD_DEVICE Wide& As(T* pointer) {
  return *reinterpret_cast<Wide*>(pointer);
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
JD_DEVICE constexpr bool HasVectorAtomics() { return true; }
JD_DEVICE void AddVector(float* total, float4 value) { atomicAdd(&As<float4>(total), value); }
#else
JD_DEVICE constexpr bool HasVectorAtomics() { return false; }
JD_DEVICE void AddVector(float*, float4) { __trap(); }
#endif

// A pair of 16-bit numbers has its first in the low half of a word.
JD_DEVICE float FromFloat16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
JD_DEVICE uint32_t ToFloat16Pair(float first, float second) {
  const __half2_raw pair = __floats2half2_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16;
}
JD_DEVICE uint32_t ToBFloat16Pair(float first, float second) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
  return pair.x | uint32_t{pair.y} << 16;
}

// `kernel<<<blocks, threads, 0, stream>>>(arguments...)`, which only nvcc can parse.
template <class... Parameters, class... Arguments>
void Enqueue(void (*kernel)(Parameters...), unsigned blocks, int threads, Stream stream,
             const Arguments&... arguments) {
  kernel<<<blocks, threads, 0, stream>>>(arguments...);
}

}  // namespace jax_deform::cuda
