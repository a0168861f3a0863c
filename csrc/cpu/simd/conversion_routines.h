// The inner loops that convert between an operand's dtype and `T`, the type in which sums are taken.
#pragma once

#include "common/buffer.h"
#include "cpu/runtime/rows.h"

namespace jax_deform::cpu {

template <class T>
constexpr Dtype kDtypeOf = sizeof(T) == 8 ? Dtype::kFloat64 : Dtype::kFloat32;

template <class T>
struct ConversionRoutines {
  void (*read)(Dtype dtype, const void* from, Index count, T* to);
  void (*write)(const T* from, Index count, Dtype dtype, void* to);
  // These two convert rows of `width` elements. In the operand, the rows are `stride` elements apart.
  void (*read_rows)(Dtype dtype, const void* from, Index stride, Index rows, Index width, Rows<T> to);
  void (*write_rows)(Rows<const T> from, Index rows, Index width, Dtype dtype, void* to, Index stride);
  // Whether the values are finite, and so small that a matrix product of two such factors is finite too: below 2^50 in
  // float.
  bool (*are_moderate)(Rows<const T> values, Index rows, Index width);
};

}  // namespace jax_deform::cpu
