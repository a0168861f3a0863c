// Keeps sums of very many terms accurate. A float32 total that takes its terms one by one drifts, and stops growing
// after 2^24 equal terms.
#pragma once

#include <type_traits>

#include "cpu/runtime/arena.h"
#include "cpu/runtime/rows.h"
#include "cpu/runtime/tiling.h"

namespace jax_deform::cpu {

// A float32 sum of this many terms is within 4e-6 of the truth even if they are all equal, which is the worst case.
constexpr int kShortSum = 256;
// This bounds the memory of the totals. An array with more sums is not given totals: long sums in all of them would
// take billions of terms.
constexpr int64_t kMostTotals = 1 << 20;

// Sums `count` rows in double, and calls keep(first column, sums, columns) for each run of the `width` columns.
template <class T, class Keep>
void SumRows(Rows<const T> rows, int count, int width, const Keep& keep) {
  constexpr int kRun = 256;
  for (int first = 0; first < width; first += kRun) {
    const int columns = std::min(kRun, width - first);
    double sums[kRun];
    std::fill_n(sums, columns, 0.0);
    for (int row = 0; row < count; ++row) {
      for (int j = 0; j < columns; ++j) sums[j] += rows[row][first + j];
    }
    keep(first, sums, columns);
  }
}

// Keeps a total in double beside each float32 sum of an array, if the sums have more than kShortSum terms. A term goes
// either straight to its total, through Add, or to the array. Flushing adds the array to the totals, and zeroes the
// array.
template <class T>
class LongSum {
 public:
  // With more than kMostTotals sums there are no totals. Their room is still taken, so that a workspace for a large
  // batch also serves a small one.
  LongSum(int64_t size, int64_t terms, Arena& arena)
      : totals_(arena.Take<double>(std::is_same_v<T, float> && terms > kShortSum ? std::min(size, kMostTotals) : 0)),
        size_(totals_ && size <= kMostTotals ? size : 0) {}

  explicit operator bool() const { return size_ > 0; }

  void Begin(void* sums, Team& team) {
    sums_ = static_cast<T*>(sums), filled_ = 0;
    if (*this) Clear(team, totals_, size_ * sizeof(double));
  }

  template <class Term>
  void Add(int64_t first, const Term* terms, Index count) const {
    if (*this) {
      for (Index i = 0; i < count; ++i) totals_[first + i] += terms[i];
    } else {
      for (Index i = 0; i < count; ++i) sums_[first + i] += static_cast<T>(terms[i]);
    }
  }

  // Notes that the `count` sums from `first` on have taken `share` of the terms that they can hold. Flushes them once
  // the shares add up to 1.
  void Flush(double share, int64_t first, int64_t count, Team& team) {
    if (!*this || (filled_ += share) < 1) return;
    filled_ = 0;
    ForEachChunk(team, count, sizeof(double), [&](int64_t begin, int64_t end) {
      for (int64_t i = first + begin; i < first + end; ++i) totals_[i] += sums_[i], sums_[i] = 0;
    });
  }

  // Leaves the results in the first `count` sums.
  void End(int64_t count, Team& team) const {
    ForEachChunk(team, *this ? count : 0, sizeof(double), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) sums_[i] = static_cast<T>(totals_[i] + sums_[i]);
    });
  }

 private:
  double* const totals_;
  const int64_t size_;
  T* sums_ = nullptr;
  double filled_ = 0;
};

}  // namespace jax_deform::cpu
