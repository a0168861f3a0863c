// The inner loops of matrix products.
#pragma once

#include "common/buffer.h"
#include "cpu/runtime/rows.h"

namespace jax_deform::cpu {

// A matrix whose rows are made of runs, such as one for each tap. The runs are evenly spaced, or a table lists them.
template <class T>
struct Runs {
  const T* data;
  Index row, run;  // the distances between them: in `table` if there is one, and otherwise in `data`
  const void* const* table = nullptr;
  Index skipped = 0;  // elements at the start of each of the table's runs

  Runs From(Index first_row, Index first_run, Index first_element) const {
    const Index at = first_row * row + first_run * run;
    return table ? Runs{nullptr, row, run, table + at, skipped + first_element}
                 : Runs{data + at + first_element, row, run};
  }
  Runs Transposed() const { return {data, run, row, table, skipped}; }
};

// Cache lines that a product prefetches for later use, a few with each block of rows, so that its arithmetic hides the
// wait. The lines are often in another core's cache, which on a server can be further away than memory.
struct Prefetch {
  const void* first = nullptr;
  Index stride = 0;  // in bytes
  int per_row = 0;   // lines for each row of the product
  int count = 0;
  bool write = false;
};

// Computes c[r][j] = the sum over i of a[r][i] * b[i][j]. `b` is a packed panel, whose rows have `columns` elements,
// padded to whole vectors. The sum takes `depth` elements, `a_step` apart, from each of the `runs` runs of a row of
// `a`. If a table lists the runs, `a_step` is 1.
template <class T>
struct PanelProduct {
  Runs<T> a;
  Index a_step;
  const T* b;
  Rows<T> c;
  int rows, columns, runs, depth;
  bool accumulate;
  Prefetch prefetch = {};
};

// c[r][j] = sum over the runs i of a[r][i][j] * b[i][j]: one independent product in each vector lane.
template <class T>
struct LaneProduct {
  Runs<T> a;
  Rows<const T> b;
  Rows<T> c;
  int rows, columns, runs;
  bool accumulate = false;
};

template <class T>
struct ProductRoutines {
  int lanes;        // elements in a vector
  int panel_width;  // the most columns of a PanelProduct
  int panel_depth;  // the rows of a panel that stay in the L1 cache

  void (*multiply_panel)(const PanelProduct<T>& product);
  void (*multiply_lanes)(const LaneProduct<T>& product);

  // Copies the start of each row's first run.
  void (*copy)(const Runs<T>& from, int rows, int columns, Rows<T> to);
  // to[j][r] = from[r][j]
  void (*transpose)(Rows<const T> from, int rows, int columns, Rows<T> to);
  // to[r] += from[r], in the order of the rows. Either stride may be 0.
  void (*add)(Rows<const T> from, int rows, int columns, Rows<T> to);
  // to[j] += weight * from[j]
  void (*add_scaled)(T weight, const T* from, int columns, T* to);

  Index Padded(Index columns) const { return (columns + lanes - 1) & -Index{lanes}; }
};

// For products of bfloat16 factors. Two neighbours along the reduction, a pair, take the place of one float.
struct PairRoutines {
  ProductRoutines<float> products;  // whose multiply_panel takes pairs in `a` and `b`

  // to[r][j] = (from[r][2j], from[r][2j + 1]), rounded.
  void (*pair_columns)(Rows<const float> from, int rows, int columns, Rows<float> to);
  // to[r][j] = (from[2r][j], from[2r + 1][j]), rounded, from float32 or bfloat16. An odd row is paired with zeros.
  void (*pair_rows)(Dtype dtype, const void* from, Index stride, int rows, int columns, Rows<float> to);
};

}  // namespace jax_deform::cpu
