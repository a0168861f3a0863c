// Reading and writing the four dtypes as vectors of the type of sums.
#pragma once

#include "cpu/routines.h"
#include "cpu/simd/vector.h"

namespace jax_deform::cpu {
namespace {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr int32_t kExponentGap = (127 - 15) << 23;  // between the biases of float32 and float16

template <int N>
JD_INLINE Vector<int32_t, N> LoadBits(const void* from) {
  return Convert<int32_t, N>(Load<N>(static_cast<const uint16_t*>(from)));
}

template <int N>
JD_INLINE Vector<float, N> Load(const BFloat16* from) {
  // GCC widens in two halves unless it is given the instruction.
#ifdef __AVX2__
  if constexpr (N == 8)
    return BitCast<__m256>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)), 16));
#endif
  return BitCast<Vector<float, N>>(BitCast<Vector<uint32_t, N>>(LoadBits<N>(from)) << 16);
}

template <int N>
JD_INLINE Vector<float, N> Load(const Float16* from) {
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#endif
#ifdef __F16C__
  if constexpr (N == 8) return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#endif
  using Bits = Vector<int32_t, N>;
  const Bits bits = LoadBits<N>(from), magnitude = bits & 0x7fff;
  const Bits normal = (magnitude << 13) + kExponentGap;
  const Bits subnormal = BitCast<Bits>(Convert<float, N>(magnitude) * 0x1p-24f);
  const auto value = BitCast<Vector<float, N>>(magnitude < 0x0400    ? subnormal
                                               : magnitude >= 0x7c00 ? normal + kExponentGap
                                                                     : normal);
  return bits > 0x7fff ? -value : value;
}

// Both round to nearest, ties to even.
JD_INLINE BFloat16 Narrow(float value, BFloat16) {
  const auto bits = BitCast<uint32_t>(value);
  return static_cast<BFloat16>(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

JD_INLINE Float16 Narrow(float value, Float16) {
  const uint32_t bits = BitCast<uint32_t>(value), magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - kExponentGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Next to 0.5, float32's own spacing is that of float16's subnormals.
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<uint32_t>(0.5f);
  const uint32_t finite = magnitude < BitCast<uint32_t>(0x1p-14f) ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return static_cast<Float16>((bits >> 16 & 0x8000) | (value != value ? 0x7e00 : finite));
}

// Calls `body` with a value of the type that stores `dtype`.
template <class Body>
JD_INLINE void WithStorage(Dtype dtype, Body&& body) {
  if (dtype == Dtype::kFloat32) body(float{});
  if (dtype == Dtype::kFloat64) body(double{});
  if (dtype == Dtype::kBFloat16) body(BFloat16{});
  if (dtype == Dtype::kFloat16) body(Float16{});
}

template <class T>
void Read(Dtype dtype, const void* from, Index count, T* to) {
  WithStorage(dtype, [&](auto storage) {
    const auto* values = static_cast<const decltype(storage)*>(from);
    ForEachVector<kLanes<T>>(
        count, [&](Index i, auto n) JD_INLINE_LAMBDA { Store(to + i, Convert<T, n>(Load<n>(values + i))); });
  });
}

template <class T>
void Write(const T* from, Index count, Dtype dtype, void* to) {
  WithStorage(dtype, [&](auto storage) {
    using Storage = decltype(storage);
    auto* values = static_cast<Storage*>(to);
    for (Index i = 0; i < count; ++i) {
      if constexpr (std::is_floating_point_v<Storage>) {
        values[i] = static_cast<Storage>(from[i]);
      } else {
        values[i] = Narrow(static_cast<float>(from[i]), storage);
      }
    }
  });
}

}  // namespace
}  // namespace jax_deform::cpu
