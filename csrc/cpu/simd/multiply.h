// Matrix products that keep a block of the result in registers. Each element of the result is one chain of
// multiply-adds in the order of the summed axis, so its bits do not depend on the block that it falls in.
#pragma once

#include "cpu/simd/move.h"

namespace jax_deform::cpu {
namespace {

// Six rows of this many vectors, one row of the panel and a broadcast fill the registers.
constexpr int kPanelVectors = kRegisters / 8;

// One step along the reduction: an element of `a` is spread over a vector, and its products are added to the sums.
template <class T>
struct MultiplyAddStep {
  static JD_INLINE Vector<T> Spread(const T* element) { return Broadcast<kLanes<T>>(*element); }
  static JD_INLINE Vector<T> Add(Vector<T> a, Vector<T> b, Vector<T> sums) { return Fma(a, b, sums); }
};

template <class T>
__attribute__((noinline)) void StorePart(Rows<const T> sums, int rows, int columns, bool accumulate, Rows<T> c) {
  accumulate ? Add(sums, rows, columns, c) : Copy<T>({sums.data, sums.stride, 0}, rows, columns, c);
}

JD_INLINE void Fetch(const Prefetch& later, Index first_row, int rows) {
  const Index first = first_row * later.per_row, left = later.count - first, stride = later.stride;
  Index count = rows * later.per_row < left ? rows * later.per_row : left;
  const char* line = static_cast<const char*>(later.first) + first * stride;
  if (later.write) {
    for (; count > 0; --count, line += stride) __builtin_prefetch(line, 1, 2);
  } else {
    for (; count > 0; --count, line += stride) __builtin_prefetch(line, 0, 2);
  }
}

// With kShort, the product may have fewer rows than the block, and the block's first row stands in for the missing
// ones. With kListed, a table lists the runs of `a`.
template <class T, class Step, int kRows, int kVectors, bool kShort, bool kListed>
JD_INLINE void MultiplyBlock(const PanelProduct<T>& p, Index first_row) {
  constexpr int N = kLanes<T>;
  const int rows = kShort && p.rows - first_row < kRows ? p.rows - first_row : kRows;
  const Index a_step = p.a_step, c_row = p.c.stride;
  T* const c = p.c.data + first_row * c_row;
  JD_UNROLL
  for (int r = 0; r < kRows; ++r) __builtin_prefetch(c + r * c_row, 1);
  if (p.prefetch.count > 0) Fetch(p.prefetch, first_row, kRows);

  Vector<T> sums[kRows][kVectors] = {};
  const T* b = p.b;
  const auto add_run = [&](const auto& element) JD_INLINE_LAMBDA {
    const T* const end = b + Index{p.depth} * kVectors * N;
#pragma GCC unroll 2
    for (Index i = 0; b != end; ++i, b += kVectors * N) {
      Vector<T> panel[kVectors];
      JD_UNROLL
      for (int v = 0; v < kVectors; ++v) panel[v] = Load<N>(b + v * N);
      JD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto value = Step::Spread(element(r, i));
        JD_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Step::Add(value, panel[v], sums[r][v]);
      }
    }
  };
  for (int run = 0; run < p.runs; ++run) {
    if constexpr (kListed) {
      const T* a[kRows];
      const void* const* starts = p.a.table + first_row * p.a.row + run * p.a.run;
      JD_UNROLL
      for (int r = 0; r < kRows; ++r) a[r] = static_cast<const T*>(starts[(r < rows ? r : 0) * p.a.row]) + p.a.skipped;
      add_run([&](int r, Index i) JD_INLINE_LAMBDA { return a[r] + i; });
    } else {
      const Index a_row = p.a.row;
      const T* a = p.a.data + first_row * a_row + run * p.a.run;
      add_run([&](int r, Index i) JD_INLINE_LAMBDA { return (a + i * a_step) + (r < rows ? r : 0) * a_row; });
    }
  }

  const auto store = [&](T* to, Index stride, bool accumulate) JD_INLINE_LAMBDA {
    JD_UNROLL
    for (int r = 0; r < kRows; ++r, to += stride) {
      JD_UNROLL
      for (int v = 0; v < kVectors; ++v) Store(to + v * N, accumulate ? Load<N>(to + v * N) + sums[r][v] : sums[r][v]);
    }
  };
  if (rows < kRows || p.columns < kVectors * N) {
    alignas(Vector<T>) T whole[kRows * kVectors * N];
    store(whole, kVectors * N, false);
    StorePart<T>({whole, kVectors * N}, rows, p.columns, p.accumulate, {c, c_row});
  } else if (p.accumulate) {
    store(c, c_row, true);
  } else {
    store(c, c_row, false);
  }
}

template <class T, class Step, int kRows, int kVectors, bool kShort, bool kListed>
__attribute__((noinline)) void MultiplyRows(const PanelProduct<T>& p, int begin, int end) {
  for (int row = begin; row < end; row += kRows) MultiplyBlock<T, Step, kRows, kVectors, kShort, kListed>(p, row);
}

// Hiding the latency of a multiply-add takes eight independent sums. So narrower panels are taken in blocks of more
// rows.
template <class T, class Step, bool kListed, int kVectors = kPanelVectors>
void MultiplyVectors(const PanelProduct<T>& p) {
  if constexpr (kVectors == 1) {
    MultiplyRows<T, Step, 8, 1, true, kListed>(p, 0, p.rows);
  } else {
    if (p.columns <= (kVectors - 1) * kLanes<T>) return MultiplyVectors<T, Step, kListed, kVectors - 1>(p);
    const int blocks = (p.rows + 5) / 6, missing = 6 * blocks - p.rows;
    const int fours = missing / 2 < blocks ? missing / 2 : blocks, fives = fours < blocks ? missing % 2 : 0;
    const int after_sixes = 6 * (blocks - fours - fives), after_fives = after_sixes + 5 * fives;
    MultiplyRows<T, Step, 6, kVectors, false, kListed>(p, 0, after_sixes);
    if (fives) MultiplyRows<T, Step, 5, kVectors, false, kListed>(p, after_sixes, after_fives);
    if (fours) MultiplyRows<T, Step, 4, kVectors, true, kListed>(p, after_fives, p.rows);
  }
}

template <class T, class Step>
void MultiplyPanel(const PanelProduct<T>& p) {
  p.a.table ? MultiplyVectors<T, Step, true>(p) : MultiplyVectors<T, Step, false>(p);
}

// Three rows share each load of `b`. If the product has fewer rows left, the first stands in for the missing ones.
template <class T, int kVectors, int N, bool kListed>
JD_INLINE void MultiplyLaneBlock(const LaneProduct<T>& p, Index first_row, Index column) {
  constexpr int kRows = 3;
  const int rows = p.rows - first_row < kRows ? p.rows - first_row : kRows;
  Vector<T, N> sums[kRows][kVectors] = {};
  for (Index i = 0; i < p.runs; ++i) {
    const T *a[kRows], *b = p.b.data + i * p.b.stride + column;
    JD_UNROLL
    for (int r = 0; r < kRows; ++r) a[r] = RunStart(p.a, kListed, first_row + (r < rows ? r : 0), i) + column;
    JD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vector<T, N> factor = Load<N>(b + v * N);
      JD_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][v] = Fma(Load<N>(a[r] + v * N), factor, sums[r][v]);
    }
  }
  JD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (r >= rows) break;
    T* to = p.c.data + (first_row + r) * p.c.stride + column;
    JD_UNROLL
    for (int v = 0; v < kVectors; ++v) Store(to + v * N, p.accumulate ? Load<N>(to + v * N) + sums[r][v] : sums[r][v]);
  }
}

template <class T, bool kListed>
__attribute__((noinline)) void MultiplyLaneRows(const LaneProduct<T>& product) {
  constexpr int N = kLanes<T>;
  const LaneProduct<T> p = product;  // No store can change a copy, so its fields stay in registers.
  for (int row = 0; row < p.rows; row += 3) {
    int first = 0;
    for (; first + 4 * N <= p.columns; first += 4 * N) MultiplyLaneBlock<T, 4, N, kListed>(p, row, first);
    ForEachVector<N>(p.columns - first, [&](int column, auto n) JD_INLINE_LAMBDA {
      MultiplyLaneBlock<T, 1, n, kListed>(p, row, first + column);
    });
  }
}

template <class T>
void MultiplyLanes(const LaneProduct<T>& p) {
  p.a.table ? MultiplyLaneRows<T, true>(p) : MultiplyLaneRows<T, false>(p);
}

// A panel takes 16 KB, half the L1 cache. AVX-512's is twice that, since shorter blocks cost more in stores.
constexpr int kPanelDepth = JD_VECTOR_BYTES == 64 ? 128 : 256;

template <class T, class Step = MultiplyAddStep<T>>
constexpr ProductRoutines<T> kProducts{kLanes<T>,        kPanelVectors * kLanes<T>,
                                       kPanelDepth,      MultiplyPanel<T, Step>,
                                       MultiplyLanes<T>, Copy<T>,
                                       Transpose<T>,     Add<T>,
                                       AddScaled<T>};

}  // namespace
}  // namespace jax_deform::cpu
