// The weights of a point's two pixels along each axis, differentiated `extra` times more than the geometry asks.
// They are NaN wherever the fraction is.
#pragma once

#include "common/coordinates.h"
#include "cpu/simd/sampling_routines.h"
#include "cpu/simd/vector.h"

namespace jax_deform::cpu {
namespace {

template <class T, int kRank>
class LinearWeights {
 public:
  static constexpr int kParts = 1;

  LinearWeights(const Points<T>& points, int extra) {
    for (int axis = 0; axis < kRank; ++axis) {
      const int order = points.derivatives[axis] + extra;
      rise_[axis] = order == 0, low_[axis] = (order == 0) - (order == 1), high_[axis] = order == 1;
    }
  }

  JD_INLINE void operator()(int axis, Index, Vector<T> fraction, Vector<T>* weights) const {
    const Vector<T> rise = fraction * rise_[axis];
    weights[0] = low_[axis] - rise, weights[1] = high_[axis] + rise;
  }

 private:
  T rise_[kRank], low_[kRank], high_[kRank];
};

// PartsPerSample says how the four pixels along an axis become two pairs.
template <class T, int kRank>
class CubicWeights {
 public:
  static constexpr int kParts = 1 << kRank;

  __attribute__((noinline)) CubicWeights(const Points<T>& points, int extra) {
    for (int axis = 0; axis < kRank; ++axis) {
      for (int i = 0; i < 4; ++i) terms_[axis][i] = KeysPolynomial<T>(i - 1, points.derivatives[axis] + extra);
      for (int s = 0; s < kSampleAlignment; ++s) upper_[axis][s] = SideOf(s, axis, kRank);
    }
  }

  JD_INLINE void operator()(int axis, Index s, Vector<T> fraction, Vector<T>* weights) const {
    constexpr int N = kLanes<T>;
    const auto upper = Load<N>(upper_[axis] + s % kSampleAlignment) != 0;
    JD_UNROLL
    for (int side = 0; side < 2; ++side) {
      const auto term = [&](T Cubic<T>::* power) JD_INLINE_LAMBDA {
        return upper ? Broadcast<N>(terms_[axis][side + 2].*power) : Broadcast<N>(terms_[axis][side].*power);
      };
      const Vector<T> high = Fma(term(&Cubic<T>::cube), fraction, term(&Cubic<T>::square));
      weights[side] = Fma(Fma(high, fraction, term(&Cubic<T>::linear)), fraction, term(&Cubic<T>::constant));
    }
  }

 private:
  Cubic<T> terms_[kRank][4];
  T upper_[kRank][kSampleAlignment];
};

// Calls body(rank, weights).
template <class T, class Body>
JD_INLINE void WithWeights(const Points<T>& points, Body&& body) {
  WithRank(points.rank, [&](auto rank) {
    points.cubic ? body(rank, CubicWeights<T, rank>(points, 0)) : body(rank, LinearWeights<T, rank>(points, 0));
  });
}

}  // namespace
}  // namespace jax_deform::cpu
