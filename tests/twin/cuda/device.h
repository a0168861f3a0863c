// csrc/cuda/device.h for the host compiler. Blocks run one after another, and so do the threads within a phase.
#pragma once

#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>

#include "cuda/launch.h"

#define JD_DEVICE inline
#define JD_DEVICE_CALL inline
#define JD_UNROLL

struct CUstream_st {};

namespace jax_deform::twin {

inline CUstream_st xla_stream;
inline std::atomic<int64_t> order_seed{1};
inline std::atomic<int64_t> busiest_thread{0};  // the most lanes that one thread has loaded or stored in one phase
inline thread_local int64_t accesses = 0;

inline void CheckStream(cuda::Stream stream, const char* action) {
  if (stream != &xla_stream) throw std::runtime_error(std::string(action) + " is not on the stream that XLA gave");
}

// Visits every index below `count`, from a start and in steps that depend on the seed.
template <class Body>
void InSomeOrder(int64_t count, const Body& body) {
  if (count == 0) return;
  const int64_t seed = order_seed;
  int64_t step = 1 + 58 * seed, index = 37 * seed % count;
  while (std::gcd(step, count) != 1) ++step;
  for (int64_t i = 0; i < count; ++i, index = (index + step) % count) body(index);
}

}  // namespace jax_deform::twin

namespace jax_deform::cuda {

template <class Body>
void Phase(const Body& body) {
  twin::InSomeOrder(kThreads, [&](int64_t thread) {
    twin::accesses = 0;
    body(static_cast<int>(thread));
    if (twin::accesses > twin::busiest_thread) twin::busiest_thread = twin::accesses;
  });
}

template <class T>
struct PerThread {
  T& operator[](int thread) { return values[thread]; }
  T values[kThreads];
};

template <class Wide, class T>
Wide& As(T* pointer) {
  if (reinterpret_cast<uintptr_t>(pointer) % alignof(Wide) != 0) throw std::runtime_error("misaligned address");
  ++twin::accesses;
  return *reinterpret_cast<Wide*>(pointer);
}

template <class Real>
void AtomicAdd(Real* total, Real value) {
  *total += value;
}

inline float FromBFloat16(uint16_t bits) {
  const uint32_t wide = uint32_t{bits} << 16;
  float value;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

inline uint16_t ToBFloat16(float value) {
  uint32_t wide;
  std::memcpy(&wide, &value, sizeof wide);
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

template <class Kernel>
void Launch(Stream stream, int64_t blocks, const Kernel& kernel) {
  static_assert(kFitsEveryCard<Kernel>);
  twin::CheckStream(stream, "a launch");
  twin::InSomeOrder(blocks, [&](int64_t block) {
    typename Kernel::Shared shared;
    std::memset(&shared, 0xff, sizeof shared);  // NaN, so that reading what no thread wrote shows.
    kernel(block, shared);
  });
}

inline void Zero(Stream stream, void* data, int64_t bytes) {
  twin::CheckStream(stream, "a memset");
  if (bytes > 0) std::memset(data, 0, bytes);
}

inline void Copy(Stream stream, void* to, const void* from, int64_t bytes) {
  twin::CheckStream(stream, "a copy");
  if (bytes > 0) std::memcpy(to, from, bytes);
}

}  // namespace jax_deform::cuda
