// The four dtypes on the device, and the run of adjacent channels that one thread handles.
#pragma once

#include <type_traits>

#include "common/batch.h"
#include "cuda/device.h"

namespace jax_deform::cuda {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
JD_DEVICE RealOf<T> Widen(T value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return FromBFloat16(value.bits);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return FromFloat16(value.bits);
  } else {
    return value;
  }
}

template <class T, class Real>
JD_DEVICE T Narrow(Real value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {ToBFloat16(static_cast<float>(value))};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {ToFloat16(static_cast<float>(value))};
  } else {
    return static_cast<T>(value);
  }
}

// Offsets and masks are touched once a sample, so a branch on their dtype is cheaper than more instantiations.
template <class Real>
JD_DEVICE Real Read(const Operand& operand, int64_t element) {
  if (operand.dtype == Dtype::kFloat32) return static_cast<const float*>(operand.data)[element];
  if (operand.dtype == Dtype::kBFloat16) return Widen(static_cast<const BFloat16*>(operand.data)[element]);
  if (operand.dtype == Dtype::kFloat16) return Widen(static_cast<const Float16*>(operand.data)[element]);
  return static_cast<Real>(static_cast<const double*>(operand.data)[element]);
}

template <class Real>
JD_DEVICE void Write(const Operand& operand, int64_t element, Real value) {
  if (operand.dtype == Dtype::kFloat32) static_cast<float*>(operand.data)[element] = Narrow<float>(value);
  if (operand.dtype == Dtype::kFloat64) static_cast<double*>(operand.data)[element] = value;
  if (operand.dtype == Dtype::kBFloat16) static_cast<BFloat16*>(operand.data)[element] = Narrow<BFloat16>(value);
  if (operand.dtype == Dtype::kFloat16) static_cast<Float16*>(operand.data)[element] = Narrow<Float16>(value);
}

constexpr int kLaneBytes = 16;

// Channels as they lie in memory. The alignment is what makes loads and stores wide.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < kLaneBytes ? sizeof(T) * kCount : kLaneBytes) Packed {
  T values[kCount];
};

template <class T, int kCount>
JD_DEVICE Packed<T, kCount> LoadPacked(const T* from) {
  return As<const Packed<T, kCount>>(from);
}

// `kChannels` channels of an array of `T`, in the dtype of sums. `Lane{}` is zero.
template <class T, int kChannels>
struct Lane {
  using Element = T;
  using Real = RealOf<T>;
  using Raw = Packed<T, kChannels>;
  static constexpr int kCount = kChannels;

  Real values[kCount];

  template <class Stored>
  static JD_DEVICE Lane From(const Packed<Stored, kCount>& packed) {
    Lane lane;
    JD_UNROLL
    for (int i = 0; i < kCount; ++i) lane.values[i] = Widen(packed.values[i]);
    return lane;
  }

  template <class Stored>
  static JD_DEVICE Lane Load(const Stored* from) {
    return From(LoadPacked<Stored, kCount>(from));
  }

  template <class Stored>
  JD_DEVICE void Store(Stored* to) const {
    Packed<Stored, kCount> packed;
    JD_UNROLL
    for (int i = 0; i < kCount; ++i) packed.values[i] = Narrow<Stored>(values[i]);
    As<Packed<Stored, kCount>>(to) = packed;
  }

  JD_DEVICE void Add(Real weight, const Lane& other) {
    JD_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] += weight * other.values[i];
  }

  JD_DEVICE Lane Times(Real factor) const {
    Lane product;
    JD_UNROLL
    for (int i = 0; i < kCount; ++i) product.values[i] = factor * values[i];
    return product;
  }

  JD_DEVICE Real Dot(const Lane& other) const {
    Real sum = 0;
    JD_UNROLL
    for (int i = 0; i < kCount; ++i) sum += values[i] * other.values[i];
    return sum;
  }
};

}  // namespace jax_deform::cuda
