// The inner loops of region pooling.
#pragma once

#include "cpu/simd/routines.h"

namespace jax_deform::cpu {

// The pixels that a bin reads along one axis. One whose weight is 0 is not read.
template <class T>
struct AxisPixels {
  const int* index;
  const T* weight;
  int count;
};

// The pixels under a bin, which are every pair of one of the rows and one of the columns. Strides are in elements.
template <class T>
struct Region {
  AxisPixels<T> rows, columns;
  Index row_stride, column_stride;
  int channels;
};

template <class T>
struct PoolLoops {
  // Stores the weighted sum of the region's pixels.
  void (*sum)(const Region<T>& region, Dtype dtype, const void* image, T scale, T* sums);
  // The adjoint, which adds to `image`.
  void (*spread)(const Region<T>& region, const T* sums, T scale, T* image);
  T (*dot)(const T* a, const T* b, int count);
};

JD_DECLARE_LOOPS(ForBothTypes<PoolLoops>, kPoolLoops);

}  // namespace jax_deform::cpu
