// A slab is a range of output pixels that is taken at once, with a row for each pixel. This struct holds what the
// backward pass keeps of a slab between its two steps.
#pragma once

#include <algorithm>

#include "cpu/product/product.h"
#include "cpu/runtime/tiling.h"

namespace jax_deform::cpu {

template <class T>
struct Slab {
  // A slab should stay in the L3 cache, yet have enough rows to give many threads a tile each.
  static constexpr int64_t kPreferredBytes = 4 << 20, kMaxBytes = 16 << 20, kPreferredRows = 384;
  static constexpr int64_t kBytesPerThread = 2 << 20;

  // dkernel and dbias get one partial sum from every `rows_per_term` rows. Only `capacity`, the most rows of a slab,
  // depends on the threads.
  int capacity, rows_per_term;
  Rows<T> cotangent, columns, dcolumns;  // `gather` has only the first, and only if it must be converted
  T* packed_cotangent;
  T *doffset, *dmask;  // for offsets and masks that several pixels share

  Slab(const Problem& problem, const Product<T>* product, int threads, Arena& arena) {
    const Sizes& sizes = problem.sizes;
    const bool has_columns = product && problem.results() != kDbias;
    const Index column_row = has_columns ? PaddedRow<T>(sizes.column_size()) : 0;
    const Index y_row = product ? PaddedRow<T>(sizes.features) : problem.y.dtype == kDtypeOf<T> ? 0 : sizes.features;
    const int64_t packed_row = has_columns ? product->packed_cotangent_size() : 0, samples = sizes.samples_per_pixel();
    const int64_t row_bytes = (2 * column_row + y_row + packed_row + samples * (sizes.rank + 1)) * sizeof(T);
    // Narrow feature groups do so little arithmetic on each column that the cache matters more.
    const int64_t least = std::min(kPreferredRows, int64_t{6} * sizes.features / std::max(sizes.feature_groups, 1));
    const int64_t for_threads = threads * std::min<int64_t>(kBytesPerThread / row_bytes, MostTileRows(sizes));
    const int64_t for_cache =
        std::clamp<int64_t>(product ? least : kPreferredRows, kPreferredBytes / row_bytes, kMaxBytes / row_bytes);
    const int64_t term = product ? product->rows_per_term() : kRowsPerTerm;
    rows_per_term = static_cast<int>(std::clamp<int64_t>(kMaxBytes / row_bytes, 1, term));
    // Rounds the rows to a multiple of `rows_per_term`, so that partial sums do not depend on the thread count.
    const int64_t terms = rows_per_term < term ? 1 : (std::max(for_cache, for_threads) + term - kRowsPerTerm) / term;
    int64_t rows = std::max<int64_t>(terms, 1) * rows_per_term;
    rows = std::max<int64_t>(1, std::min(rows, sizes.pixels));

    capacity = static_cast<int>(rows);
    cotangent = {arena.Take<T>(rows * y_row), y_row};
    columns = {arena.Take<T>(rows * column_row), column_row};
    dcolumns = {arena.Take<T>(rows * column_row), column_row};
    packed_cotangent = arena.Take<T>(rows * packed_row);
    doffset = arena.Take<T>(rows * samples * sizes.rank);
    dmask = arena.Take<T>(rows * samples);
  }

  typename Product<T>::Cotangent ProductCotangent() const { return {cotangent, packed_cotangent, capacity}; }
};

}  // namespace jax_deform::cpu
