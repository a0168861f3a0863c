// An array of any dtype in an allocation of exactly its size, so that a sanitizer sees every overrun.
#pragma once

#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "common/buffer.h"

namespace jax_deform::test {

struct Array {
  Dtype dtype = Dtype::kAbsent;
  Dims dims;
  std::vector<unsigned char> bytes;

  Array() = default;
  // Starts as NaN in every dtype, so that an element that is never written shows.
  Array(Dtype dtype, Dims dims) : dtype(dtype), dims(dims), bytes(size() * SizeOf(dtype), 0xff) {}

  explicit operator bool() const { return dtype != Dtype::kAbsent; }
  int64_t size() const { return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies<>()); }
  Buffer buffer() { return {"array", bytes.data(), dtype, dims}; }

  // The element at `index`, where axes of size 1 broadcast.
  int64_t Find(const Dims& index) const {
    int64_t element = 0;
    for (size_t axis = 0; axis < index.size(); ++axis) element = element * dims[axis] + index[axis] % dims[axis];
    return std::accumulate(dims.begin() + index.size(), dims.end(), element, std::multiplies<>());
  }

  double Get(int64_t i) const {
    if (dtype == Dtype::kFloat64) return As<double>(i);
    if (dtype == Dtype::kFloat32) return As<float>(i);
    const int bits = As<uint16_t>(i), exponent = (bits & 0x7fff) >> fraction_bits(), one = 1 << fraction_bits();
    const int fraction = bits % one;
    double value = std::ldexp(fraction + (exponent ? one : 0), std::max(exponent, 1) - bias() - fraction_bits());
    if (exponent == 2 * bias() + 1) value = fraction ? NAN : INFINITY;
    return bits >> 15 ? -value : value;
  }

  // `value` must be zero, normal in the dtype without rounding, or not finite.
  void Set(int64_t i, double value) {
    if (dtype == Dtype::kFloat64) return Put(i, value);
    if (dtype == Dtype::kFloat32) return Put(i, static_cast<float>(value));
    int bits = (2 * bias() + 1) << fraction_bits() | std::isnan(value);
    if (value == 0) {
      bits = 0;
    } else if (std::isfinite(value)) {
      const int exponent = std::ilogb(value);
      bits = ((exponent + bias() - 1) << fraction_bits()) + std::ldexp(std::abs(value), fraction_bits() - exponent);
    }
    Put(i, static_cast<uint16_t>(bits | (value < 0) << 15));
  }

  // Half a unit in the last place, relatively. Wider dtypes hold the tests' results exactly.
  double rounding() const { return SizeOf(dtype) == 2 ? std::ldexp(1, -fraction_bits() - 1) : 0; }

 private:
  int fraction_bits() const { return dtype == Dtype::kFloat16 ? 10 : 7; }
  int bias() const { return dtype == Dtype::kFloat16 ? 15 : 127; }

  template <class T>
  T As(int64_t i) const {
    T value;
    std::memcpy(&value, &bytes[i * sizeof value], sizeof value);
    return value;
  }
  template <class T>
  void Put(int64_t i, T value) {
    std::memcpy(&bytes[i * sizeof value], &value, sizeof value);
  }
};

}  // namespace jax_deform::test
