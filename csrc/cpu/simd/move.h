// Copies, transposes and sums of rows. These pack the factors of a matrix product, and finish its result.
#pragma once

#include "cpu/simd/product_routines.h"
#include "cpu/simd/vector.h"

namespace jax_deform::cpu {
namespace {

// `listed` says whether `runs` has a table. Callers pass a constant, which keeps that test out of their loops.
template <class T>
JD_INLINE const T* RunStart(const Runs<T>& runs, bool listed, Index row, Index run) {
  const Index at = row * runs.row + run * runs.run;
  return listed ? static_cast<const T*>(runs.table[at]) + runs.skipped : runs.data + at;
}

// Rows are often as short as a panel is wide, so the inner loop runs down them.
template <class T>
void Copy(const Runs<T>& source, int rows, int columns, Rows<T> to) {
  constexpr int N = kLanes<T>;
  const Runs<T> from = source;  // No store can change a copy, so its fields stay in registers.
  const auto copy = [&](int column, auto vectors, auto n) JD_INLINE_LAMBDA {
    for (Index r = 0; r < rows; ++r) {
      const T* row = RunStart(from, from.table != nullptr, r, 0) + column;
      for (int v = 0; v < vectors; ++v) Store(to.data + r * to.stride + column + v * n, Load<n>(row + v * n));
    }
  };
  int column = 0;
  for (; column + 2 * N <= columns; column += 2 * N) copy(column, Constant<2>{}, Constant<N>{});
  ForEachRemainder<N>(column, columns, [&](int first, auto n) JD_INLINE_LAMBDA { copy(first, Constant<1>{}, n); });
}

template <class T>
void Transpose(Rows<const T> from, int rows, int columns, Rows<T> to) {
  const Index whole_rows = rows & -4, whole_columns = columns & -4;
  for (Index r = 0; r < whole_rows; r += 4) {
    for (Index j = 0; j < whole_columns; j += 4) {
      const T* in = from.data + r * from.stride + j;
      const auto a = Load<4>(in), b = Load<4>(in + from.stride);
      const auto c = Load<4>(in + 2 * from.stride), d = Load<4>(in + 3 * from.stride);
      const auto ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5),
                 ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
      const auto cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5),
                 cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
      T* out = to.data + j * to.stride + r;
      Store(out, __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5));
      Store(out + to.stride, __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7));
      Store(out + 2 * to.stride, __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5));
      Store(out + 3 * to.stride, __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7));
    }
  }
  for (Index r = 0; r < rows; ++r) {
    for (Index j = r < whole_rows ? whole_columns : 0; j < columns; ++j) {
      to.data[j * to.stride + r] = from.data[r * from.stride + j];
    }
  }
}

template <class T>
void Add(Rows<const T> from, int rows, int columns, Rows<T> to) {
  for (Index r = 0; r < rows; ++r) {
    const T* terms = from.data + r * from.stride;
    T* sums = to.data + r * to.stride;
    ForEachVector<kLanes<T>>(
        columns, [&](int j, auto n) JD_INLINE_LAMBDA { Store(sums + j, Load<n>(sums + j) + Load<n>(terms + j)); });
  }
}

template <class T>
void AddScaled(T weight, const T* from, int columns, T* to) {
  ForEachVector<kLanes<T>>(columns, [&](int j, auto n) JD_INLINE_LAMBDA {
    Store(to + j, Fma(Broadcast<n>(weight), Load<n>(from + j), Load<n>(to + j)));
  });
}

}  // namespace
}  // namespace jax_deform::cpu
