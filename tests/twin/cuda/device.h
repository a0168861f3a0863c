// csrc/cuda/device.h for the host compiler.
#pragma once

#include "cuda/stream.h"
#include "toolkit.h"

#define JD_DEVICE inline
#define JD_DEVICE_CALL inline
#define JD_UNROLL
#define JD_UNROLL_BY_4
#define JD_NO_UNROLL

namespace jax_deform::cuda {

inline int64_t MaxWindowsPerLaunch() { return twin::controls.max_windows_per_launch; }

template <class T>
T& Shared() {
  static_assert(std::is_trivially_default_constructible_v<T>);
  static T variable;
  static uint64_t last_block;
  twin::ClaimShared(&variable, sizeof variable, last_block);
  return variable;
}

template <class Wide, class T>
Wide& As(T* pointer) {
  ++twin::accesses;
  if (!std::is_const_v<Wide> && twin::ReadOnlySlot(pointer) == pointer) twin::Fail("a store follows a read-only load");
  return *twin::Aligned(reinterpret_cast<Wide*>(pointer));
}

inline bool HasVectorAtomics() { return twin::controls.vector_atomics; }

inline void AddVector(float* total, float4 value) {
  twin::CountVectorAtomic(total, sizeof value);
  float4& sum = As<float4>(total);
  sum = {sum.x + value.x, sum.y + value.y, sum.z + value.z, sum.w + value.w};
}

inline uint16_t ToBFloat16(float value) {
  const uint32_t wide = __float_as_uint(value);
  return std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
}

inline float FromFloat16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float special = mantissa ? NAN : INFINITY;
  const float finite = exponent ? std::ldexp(1024.0f + mantissa, exponent - 25) : std::ldexp(1.0f * mantissa, -24);
  return (bits >> 15 ? -1 : 1) * (exponent == 31 ? special : finite);
}

inline uint16_t ToFloat16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  const int exponent = magnitude < 0x1p-14f ? -14 : std::ilogb(magnitude);
  // The leading bit of a normal number carries into the exponent.
  return sign | (((exponent + 14) << 10) + static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent))));
}

inline uint32_t ToFloat16Pair(float first, float second) {
  return ToFloat16(first) | uint32_t{ToFloat16(second)} << 16;
}

inline uint32_t ToBFloat16Pair(float first, float second) {
  return ToBFloat16(first) | uint32_t{ToBFloat16(second)} << 16;
}

template <class... Parameters, class... Arguments>
void Enqueue(void (*kernel)(Parameters...), unsigned blocks, int threads, Stream stream,
             const Arguments&... arguments) {
  twin::Queue(stream, "a launch");
  twin::RunGrid(blocks, threads, [&] { kernel(arguments...); });
}

}  // namespace jax_deform::cuda
