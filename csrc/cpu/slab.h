// What the backward pass keeps about a range of output pixels between its two steps.
#pragma once

#include <algorithm>

#include "cpu/product.h"

namespace jax_deform::cpu {

template <class T>
struct Slab {
  // A slab should stay in the L3 cache, yet have enough rows to give many threads a tile each.
  static constexpr int64_t kPreferredBytes = 4 << 20, kMaxBytes = 16 << 20, kPreferredRows = 384, kRowMultiple = 128;

  int capacity;
  Rows<T> cotangent, columns, dcolumns;  // `gather` has only the first
  T* packed_cotangent;
  Corners<T> corners;
  T *doffset, *dmask;  // for offsets and masks that several pixels share

  Slab(const Sizes& sizes, const Product<T>* product, Arena& arena) {
    const Index column_row = product ? PaddedRow<T>(sizes.column_size()) : 0, y_row = PaddedRow<T>(sizes.features);
    const int64_t packed_row = product ? product->packed_cotangent_size() : 0, samples = sizes.samples_per_pixel();
    const int64_t sample_bytes = ((sizeof(int) + sizeof(T)) << sizes.rank) + (sizes.rank + 1) * sizeof(T);
    const int64_t row_bytes = (2 * column_row + y_row + packed_row) * sizeof(T) + samples * sample_bytes;
    int64_t rows = std::min(std::max(kPreferredBytes / row_bytes, kPreferredRows), kMaxBytes / row_bytes);
    if (rows > kRowMultiple) rows -= rows % kRowMultiple;
    rows = std::max<int64_t>(1, std::min(rows, sizes.pixels));

    capacity = static_cast<int>(rows);
    cotangent = {arena.Take<T>(rows * y_row), y_row};
    columns = {arena.Take<T>(rows * column_row), column_row};
    dcolumns = {arena.Take<T>(rows * column_row), column_row};
    packed_cotangent = arena.Take<T>(rows * packed_row);
    const Index stride = PaddedRow<int>(rows * samples);
    corners = {arena.Take<int>(stride << sizes.rank), arena.Take<T>(stride << sizes.rank), stride};
    doffset = arena.Take<T>(rows * samples * sizes.rank);
    dmask = arena.Take<T>(rows * samples);
  }

  typename Product<T>::Cotangent ProductCotangent() const { return {cotangent, packed_cotangent, capacity}; }

  // The gradient of the samples, from `row` on. `gather` sums its taps, so they all have the pixel's cotangent.
  Columns<const T> SampleCotangent(int row, int channels) const {
    if (dcolumns.data) return {dcolumns[row], dcolumns.stride, channels};
    return {cotangent[row], cotangent.stride, 0};
  }
};

}  // namespace jax_deform::cpu
