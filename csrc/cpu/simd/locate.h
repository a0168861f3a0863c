// Coordinate maths, vectorised across samples: it would otherwise cost more than reading a narrow group's channels.
#pragma once

#include "common/coordinates.h"
#include "cpu/simd/sampling_routines.h"
#include "cpu/simd/weights.h"

namespace jax_deform::cpu {
namespace {

template <int kParts, int kWidth, class T>
void RepeatInPlace(T* values, Index count) {
  for (Index s = count; s-- > 0;) {
    T held[kWidth];
    std::memcpy(held, values + s * kWidth, sizeof held);
    JD_UNROLL
    for (int part = 0; part < kParts; ++part) std::memcpy(values + (s * kParts + part) * kWidth, held, sizeof held);
  }
}

template <class T>
void Split(const Points<T>& points, bool masked) {
  WithRank(points.rank, [&](auto rank) {
    RepeatInPlace<1 << rank, rank>(points.offset, points.count >> rank);
    if (masked) RepeatInPlace<1 << rank, 1>(points.mask, points.count >> rank);
  });
}

// Puts each axis's offsets where its fractions will be.
template <class T, int kRank>
void SeparateAxes(const Points<T> points) {
  const Index count = RoundUp(points.count, kSampleAlignment);
  JD_INDEPENDENT
  for (Index s = 0; s < count; ++s) {
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis)
      points.fraction[axis * points.corners.stride + s] = points.offset[s * kRank + axis];
  }
}

template <class T, Boundary kBoundary>
void LocateAxis(const Points<T>& points, int axis, int start) {
  const Index row = axis * points.corners.stride;
  const Pattern& pattern = points.pattern;
  const int *step = pattern.step + axis * pattern.stride, *size = pattern.size + axis * pattern.stride;
  int *low = points.low + row, *high = points.high + row;
  T* fraction = points.fraction + row;
  const bool cubic = points.cubic;
  const Index count = RoundUp(points.count, kSampleAlignment);
  JD_INDEPENDENT
  for (Index s = 0; s < count; ++s) {
    const Neighbours<T> found = Locate<kBoundary>(start + step[s], fraction[s], size[s]);
    low[s] = found.low, high[s] = found.high, fraction[s] = FractionOf(found, cubic);
  }
}

template <class T>
bool AnyFar(const Points<T>& points) {
  int far = 0;
  for (Index i = 0; i < Index{points.count} * points.rank; ++i) far |= IsFar(points.offset[i]);
  return far;
}

template <class T>
bool LocatePoints(const Points<T>& points, const int* window_start, const Boundary* boundary) {
  WithRank(points.rank, [&](auto rank) { SeparateAxes<T, rank>(points); });
  for (int axis = 0; axis < points.rank; ++axis) {
    if (boundary[axis] == Boundary::kZeros) {
      LocateAxis<T, Boundary::kZeros>(points, axis, window_start[axis]);
    } else if (boundary[axis] == Boundary::kEdge) {
      LocateAxis<T, Boundary::kEdge>(points, axis, window_start[axis]);
    } else if (AnyFar(points)) {
      return false;
    } else if (boundary[axis] == Boundary::kWrap) {
      LocateAxis<T, Boundary::kWrap>(points, axis, window_start[axis]);
    } else if (boundary[axis] == Boundary::kReflect) {
      LocateAxis<T, Boundary::kReflect>(points, axis, window_start[axis]);
    } else {
      LocateAxis<T, Boundary::kSymmetric>(points, axis, window_start[axis]);
    }
  }
  return true;
}

template <class T, int kRank, class Weights>
void WeighCorners(const Points<T> points, const Weights weigh) {
  constexpr int N = kLanes<T>;
  using Ints = Vector<int, N>;
  using Unsigned = Vector<unsigned, N>;  // A corner that is outside may overflow on the way.
  const Index stride = points.corners.stride;
  for (Index s = 0; s < points.count; s += N) {
    Ints index[kRank][2], weightless[kRank][2];
    Unsigned size[kRank];
    Vector<T> factor[kRank][2];
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      size[axis] = BitCast<Unsigned>(Load<N>(points.pattern.size + axis * points.pattern.stride + s));
      index[axis][0] = Load<N>(points.low + axis * stride + s);
      index[axis][1] = Load<N>(points.high + axis * stride + s);
      weigh(axis, s, Load<N>(points.fraction + axis * stride + s), factor[axis]);
      weightless[axis][0] = Convert<int, N>(factor[axis][0] == 0);
      weightless[axis][1] = Convert<int, N>(factor[axis][1] == 0);
    }
    const Vector<T> mask = Load<N>(points.mask + s);
    const auto first = BitCast<Unsigned>(Load<N>(points.pattern.first_pixel + s));
    JD_UNROLL
    for (int corner = 0; corner < 1 << kRank; ++corner) {
      Unsigned pixel{};
      Ints outside{}, dropped{};
      Vector<T> weight = mask;
      JD_UNROLL
      for (int axis = 0; axis < kRank; ++axis) {
        const int side = SideOf(corner, axis, kRank);
        pixel = pixel * size[axis] + BitCast<Unsigned>(index[axis][side]);
        outside |= index[axis][side];
        dropped |= weightless[axis][side];
        weight *= factor[axis][side];
      }
      const Ints neighbour = BitCast<Ints>(first + pixel) | (outside >> 31);
      if (points.neighbour) Store(points.neighbour + corner * stride + s, neighbour);
      Store(points.corners.pixel + corner * stride + s, neighbour | dropped);
      Store(points.corners.weight + corner * stride + s, weight);
    }
  }
}

template <class T>
void Weigh(const Points<T>& points) {
  WithWeights(points, [&](auto rank, const auto& weights) { WeighCorners<T, rank>(points, weights); });
}

}  // namespace
}  // namespace jax_deform::cpu
