// The gradients of offsets and masks from the dot products of cotangents with corners, vectorised across samples.
#pragma once

#include "cpu/simd/shuffle.h"
#include "cpu/simd/weights.h"

namespace jax_deform::cpu {
namespace {

// Replaces each run of `parts` values, a power of two, by its sum.
template <class T>
__attribute__((noinline)) void SumParts(T* values, Index count, int parts) {
  for (; parts > 1; parts /= 2) {
    count /= 2;
    for (Index i = 0; i < count; ++i) values[i] = values[2 * i] + values[2 * i + 1];
  }
}

// It overwrites the points' fractions.
template <class T, int kRank, class Weights>
void GradientsFromDots(const Points<T> points, const Weights weigh, const T* dots, T* doffset, T* dmask) {
  constexpr int N = kLanes<T>, kDots = DotsPerSample(kRank), kParts = Weights::kParts;
  const Weights weigh_slopes(points, 1);
  const Index stride = points.corners.stride, count = RoundUp(points.count, kSampleAlignment);
  // No NaN crosses a weight of zero.
  const auto blend = [](const Vector<T>* weights, const Vector<T>* pair) JD_INLINE_LAMBDA {
    const Vector<T> zero{};
    return weights[0] * (weights[0] == 0 ? zero : pair[0]) + weights[1] * (weights[1] == 0 ? zero : pair[1]);
  };
  T* const slopes = points.fraction;
  for (Index s = 0; s < count; s += N) {
    // Row kRank is the value, and the others are its slopes. The axes are summed out from the last.
    Vector<T> terms[kRank + 1][kDots];
    JD_UNROLL
    for (int j = 0; j < kDots; j += 4) LoadColumns(dots + s * kDots + j, kDots, terms[kRank] + j);
    JD_UNROLL
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const Vector<T> fraction = Load<N>(points.fraction + axis * stride + s);
      Vector<T> weights[2], slope_weights[2];
      weigh(axis, s, fraction, weights), weigh_slopes(axis, s, fraction, slope_weights);
      JD_UNROLL
      for (int pair = 0; pair < 1 << axis; ++pair) {
        terms[axis][pair] = blend(slope_weights, terms[kRank] + 2 * pair);
        JD_UNROLL
        for (int row = axis + 1; row <= kRank; ++row) terms[row][pair] = blend(weights, terms[row] + 2 * pair);
      }
    }
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis)
      Store(slopes + axis * stride + s, Load<N>(points.mask + s) * terms[axis][0]);
    Store(dmask + s, terms[kRank][0]);
  }

  if constexpr (kParts > 1) {
    for (int row = 0; row <= kRank; ++row) SumParts(row < kRank ? slopes + row * stride : dmask, count, kParts);
  }
  JD_INDEPENDENT
  for (Index s = 0; s < count / kParts; ++s) {
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) doffset[s * kRank + axis] = slopes[axis * stride + s];
  }
}

}  // namespace
}  // namespace jax_deform::cpu
