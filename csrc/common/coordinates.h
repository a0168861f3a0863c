// Finds the two pixels around a position along one axis, one sample at a time. The CUDA kernels locate their samples
// with this, and the CPU kernels poll for crowds with it. cpu/engine/locate.simd.cc applies the same boundaries to
// vectors.
#pragma once

#include <math.h>

#include "common/geometry.h"

namespace jax_deform {

constexpr int kOutside = -1;

// An offset this large leaves any image from any tap, yet the sum of the offset and the tap still fits an int. The
// number is exact in float32.
constexpr int kFarOffset = 2 * kMaxCoordinate + 128;

template <class Real>
struct Neighbours {
  int low, high;  // kOutside if there is no such pixel
  Real fraction;  // the weight of `high`; NaN, with both pixels outside, if the offset is not finite
};

JD_HOST_DEVICE int Modulo(int index, int size) {
  const int remainder = index % size;
  return remainder + (remainder < 0 ? size : 0);
}

template <class Real>
JD_HOST_DEVICE int FloorToInt(Real value) {
  return static_cast<int>(floor(value));
}

template <class Real>
JD_HOST_DEVICE bool IsFar(Real offset) {
  return (offset > static_cast<Real>(kFarOffset)) | (offset < static_cast<Real>(-kFarOffset));
}

JD_HOST_DEVICE constexpr bool IsPeriodic(Boundary boundary) { return boundary >= Boundary::kWrap; }

// After how many pixels a periodic boundary repeats.
JD_HOST_DEVICE int Period(Boundary boundary, int size) {
  const int reflected = size > 1 ? 2 * size - 2 : 1;
  return boundary == Boundary::kWrap ? size : boundary == Boundary::kReflect ? reflected : 2 * size;
}

// The pixel that a periodic boundary puts at position `phase`, which must lie between 0 and the period.
JD_HOST_DEVICE int PixelInPeriod(Boundary boundary, int phase, int size) {
  const int mirrored = Period(boundary, size) - phase - (boundary == Boundary::kSymmetric ? 1 : 0);
  return phase < size ? phase : mirrored;
}

// Brings a far offset near, by whole periods. A double holds the remainder exactly. The offset moves by an even number
// of pixels, because a filter of one pixel rounds halves to even positions.
JD_HOST_DEVICE double Unwind(double offset, int period) {
  return fmod(offset, static_cast<double>(period << (period & 1)));
}

// On a periodic axis, `offset` must not be further than kFarOffset. In a mirror image of the axis, `high` is below
// `low`, or is the same pixel.
template <Boundary kBoundary, class Real>
JD_HOST_DEVICE Neighbours<Real> Locate(int base, Real offset, int size) {
  const Real far = static_cast<Real>(kFarOffset), zero_or_nan = offset - offset;
  const Real above = offset > -far ? offset : -far, near = above < far ? above : far;
  const int whole = FloorToInt(near);
  int low = base + whole, high = low + 1;
  if constexpr (kBoundary == Boundary::kZeros) {
    low = static_cast<unsigned>(low) < static_cast<unsigned>(size) ? low : kOutside;
    high = static_cast<unsigned>(high) < static_cast<unsigned>(size) ? high : kOutside;
  } else if constexpr (kBoundary == Boundary::kEdge) {
    low = low < 0 ? 0 : low, high = high < 0 ? 0 : high;
    low = low < size ? low : size - 1, high = high < size ? high : size - 1;
  } else {
    const int period = Period(kBoundary, size), phase = Modulo(low, period);
    low = PixelInPeriod(kBoundary, phase, size);
    high = PixelInPeriod(kBoundary, phase + 1 < period ? phase + 1 : 0, size);
  }
  const int lost = zero_or_nan == 0 ? 0 : kOutside;
  return {low | lost, high | lost, near - static_cast<Real>(whole) + zero_or_nan};
}

// The same for any boundary and any offset, one sample at a time.
template <class Real>
JD_HOST_DEVICE Neighbours<Real> Locate(Boundary boundary, int base, Real offset, int size) {
  if (boundary == Boundary::kZeros) return Locate<Boundary::kZeros>(base, offset, size);
  if (boundary == Boundary::kEdge) return Locate<Boundary::kEdge>(base, offset, size);
  const int period = Period(boundary, size);
  const auto phases = Locate<Boundary::kWrap, double>(base, IsFar(offset) ? Unwind(offset, period) : offset, period);
  return {PixelInPeriod(boundary, phases.low, size), PixelInPeriod(boundary, phases.high, size),
          static_cast<Real>(phases.fraction)};
}

}  // namespace jax_deform
