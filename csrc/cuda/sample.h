// From a window's tap to the pixels that it reads, and their weights. Every kernel finds its samples here.
//
// A sample is a product of spans, one for each axis, and a span is two adjacent pixels. A sample of a wider filter is
// a sum of such products, its parts. The kernels see only pixels and weights, so that boundaries, levels and filters
// need no code there.
#pragma once

#include "common/coordinates.h"
#include "cuda/numbers.h"
#include "cuda/windows.h"

namespace jax_deform::cuda {

// The first axis is the highest bit of a corner's number.
template <int kRank>
JD_DEVICE constexpr bool IsHigh(int corner, int axis) {
  return corner >> (kRank - 1 - axis) & 1;
}

// Of two adjacent pixels. They are NaN if the offset is not finite.
template <class Real>
struct Weights {
  Real low, high;
};

// The first of the two pixels of the filter that a part reads along one axis. If the support is odd, the last span's
// high pixel lies past the filter, and has no weight.
JD_DEVICE int SpanStart(const Windows& windows, uint32_t part, int axis) {
  JD_NO_UNROLL
  for (int later = axis + 1; later < windows.geometry.rank; ++later) part = windows.spans.Divide(part).quotient;
  return 2 * static_cast<int>(windows.spans.Divide(part).remainder);
}

template <class Real>
JD_DEVICE Weights<Real> LinearWeights(int order, Real fraction) {
  const Real one_or_nan = 1 + (fraction - fraction);
  return {order ? -one_or_nan : 1 - fraction, order ? one_or_nan : fraction};
}

// The weights of the filter's pixels `start` and `start + 1`, or with `slope` their derivatives.
template <class Real>
JD_DEVICE Weights<Real> FilterWeights(const Filter& filter, int start, Real fraction, bool slope) {
  Weights<Real> weights{fraction - fraction, fraction - fraction};
  JD_NO_UNROLL
  for (int i = 0; i < filter.support; ++i) {
    weights.low = weights.low * fraction + filter.Coefficient<Real>(start, i, slope);
    weights.high = weights.high * fraction + filter.Coefficient<Real>(start + 1, i, slope);
  }
  if (filter.never_negative && !slope && weights.low < 0) weights.low = 0;
  return weights;
}

template <class Real>
JD_DEVICE_CALL Weights<Real> SpanWeights(const Windows& windows, int part, int axis, Real fraction, bool slope) {
  return FilterWeights(windows.geometry.filters[axis], SpanStart(windows, part, axis), fraction, slope);
}

// The two pixels that a sample reads along one axis. If they are the same, `high` has all the weight, so that a slope
// there is exactly zero.
template <class Real>
struct Span : Neighbours<Real> {
  Weights<Real> weights;
};

// Right for any boundary, dtype and interpolation. It is rarely needed, and inlining it would multiply nvcc's time.
template <class Real>
JD_DEVICE_CALL Span<Real> AnySpan(const Windows& windows, const char* offset, int base, int size, int part, int axis) {
  const Filter& filter = windows.geometry.filters[axis];
  const double moved = ReadAny(offset, windows.offset.dtype);
  const int up = filter.RoundsUp(base, moved), start = SpanStart(windows, part, axis);
  const Neighbours<double> found =
      Locate(windows.geometry.boundary[axis], base + up - (filter.support - 1) / 2 + start, moved, size);
  const Real fraction = static_cast<Real>(found.fraction + (filter.support % 2 ? 0.5 - up : 0));
  Weights<Real> weights = FilterWeights(filter, start, fraction, false);
  if (found.low == found.high) weights = {weights.low - weights.low, weights.low + weights.high};
  return {{found.low, found.high, fraction}, weights};
}

// One part of a sample. A linear sample has only one.
template <class Real, int kRank>
struct Sample {
  int level;
  Span<Real> spans[kRank];
  Real mask;

  static JD_DEVICE Sample Of(const Windows& windows, const Window<kRank>& window, uint32_t tap, int part) {
    const Geometry& geometry = windows.geometry;
    const PerSampleArray &offset = windows.offset, &mask = windows.mask;
    const char* const own_mask = window.masks + tap * mask.sample_bytes;
    const char* offsets[kRank];
    uint32_t index[kRank];
    int bases[kRank];
    Unravel<kRank>(tap, windows.kernel_shape, index);
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      offsets[axis] = window.offsets + (tap * offset.sample_bytes + axis * offset.element_bytes);
      bases[axis] = window.start[axis] + geometry.TapStep(axis, static_cast<int>(index[axis]));
    }
    Sample sample;
    sample.level = geometry.LevelNumber(static_cast<int>(tap));
    const int* const shape = geometry.levels[sample.level].shape;

    // Between two pixels of the image every boundary agrees with "zeros", which is the cheapest.
    if constexpr (std::is_same_v<Real, float>) {
      bool is_right = windows.is_linear_and_narrow;
      sample.mask = ReadNarrow(own_mask, mask.dtype);
      JD_UNROLL
      for (int axis = 0; axis < kRank; ++axis) {
        const auto found = Locate<Boundary::kZeros>(bases[axis], ReadNarrow(offsets[axis], offset.dtype), shape[axis]);
        sample.spans[axis] = {found, LinearWeights(windows.linear_orders[axis], found.fraction)};
        is_right &= (geometry.boundary[axis] == Boundary::kZeros) | ((found.low | found.high) != kOutside);
      }
      if (is_right) return sample;
    }

    sample.mask = static_cast<Real>(ReadAny(own_mask, mask.dtype));
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      sample.spans[axis] = AnySpan<Real>(windows, offsets[axis], bases[axis], shape[axis], part, axis);
    }
    // See `Gather::part_bits`. The first test lets the compiler drop the second where `part` is a constant 0.
    if (part > 0 && part >= windows.part_count) sample.spans[0] = {{kOutside, kOutside, 0}, {0, 0}};
    return sample;
  }

  // Without the mask.
  JD_DEVICE Real Weight(int corner) const {
    Real weight = 1;
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      weight *= IsHigh<kRank>(corner, axis) ? spans[axis].weights.high : spans[axis].weights.low;
    }
    return weight;
  }

  JD_DEVICE Real MaskedWeight(int corner) const { return Weight(corner) == 0 ? 0 : mask * Weight(corner); }

  // In the whole image, or kOutside.
  JD_DEVICE int Pixel(const Geometry& geometry, int corner) const {
    const Level& own = geometry.levels[level];
    uint32_t pixel = 0;
    int any_outside = 0;
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      const int index = IsHigh<kRank>(corner, axis) ? spans[axis].high : spans[axis].low;
      pixel = pixel * own.shape[axis] + index;
      any_outside |= index;
    }
    return static_cast<int>(own.first_pixel + pixel) | (any_outside < 0 ? kOutside : 0);
  }
};

}  // namespace jax_deform::cuda
