// From the dot products of a sample's cotangent with its corners to the gradients of its offset and mask.
#pragma once

#include "cuda/sample.h"

namespace jax_deform::cuda {

template <class Real, int kRank>
using Dots = Real[1 << kRank];

// No inf or NaN crosses a weight of zero.
template <class Real, int kRank>
JD_DEVICE Real WeighDots(const Real* dots, const Weights<Real>* weights) {
  if constexpr (kRank == 0) {
    return dots[0];
  } else {
    const Real low = WeighDots<Real, kRank - 1>(dots, weights + 1);
    const Real high = WeighDots<Real, kRank - 1>(dots + (1 << (kRank - 1)), weights + 1);
    return (weights->low == 0 ? 0 : weights->low * low) + (weights->high == 0 ? 0 : weights->high * high);
  }
}

// Between two corners: the slope, or else the value, which at a fraction of 0 ignores even a NaN in `high`.
template <class Real>
JD_DEVICE Real Between(Real low, Real high, Real fraction, bool slope) {
  const Real rise = high - low;
  return slope ? rise + (fraction - fraction) : fraction == 0 ? low : low + fraction * rise;
}

// The gradients of one linear sample, from the dot products of its cotangent with its corners. The first axis is the
// highest bit of a corner's number. Neither result includes the mask. `slopes` is `Windows::slopes`.
template <int kRank, class Real>
JD_DEVICE void SampleGradients(const Real* dots, const Real* fraction, Real* slope, Real& value, int slopes = 0) {
  Real low = dots[0], high = dots[1];
  if constexpr (kRank > 1) {
    Real low_slope[kRank - 1], high_slope[kRank - 1];
    SampleGradients<kRank - 1>(dots, fraction + 1, low_slope, low, slopes >> 1);
    SampleGradients<kRank - 1>(dots + (1 << (kRank - 1)), fraction + 1, high_slope, high, slopes >> 1);
    for (int i = 0; i < kRank - 1; ++i) slope[i + 1] = Between(low_slope[i], high_slope[i], fraction[0], slopes & 1);
  }
  slope[0] = slopes & 1 ? 0 : high - low;
  value = Between(low, high, fraction[0], slopes & 1);
}

// Without the mask.
template <class Real, int kRank>
struct TapGradients {
  Real slopes[kRank], value;

  // Call this for each part of the sample, starting from zeros.
  JD_DEVICE void Add(const Windows& windows, int part, const Real* fraction, const Dots<Real, kRank>& dots) {
    if (windows.is_linear) return SampleGradients<kRank>(dots, fraction, slopes, value, windows.slopes);
    Weights<Real> weights[kRank], derivatives[kRank];
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      weights[axis] = SpanWeights(windows, part, axis, fraction[axis], false);
      derivatives[axis] = SpanWeights(windows, part, axis, fraction[axis], true);
    }
    value += WeighDots<Real, kRank>(dots, weights);
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      const Weights<Real> kept = weights[axis];
      weights[axis] = derivatives[axis];
      slopes[axis] += WeighDots<Real, kRank>(dots, weights);
      weights[axis] = kept;
    }
  }
};

}  // namespace jax_deform::cuda
