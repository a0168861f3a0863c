// One to three channels cannot fill a vector, so for such images the vectors run across samples instead. A footprint's
// row is then contiguous in memory, and a few loads read all of its corners.
#pragma once

#include "cpu/engine/pieces.h"
#include "cpu/simd/shuffle.h"

namespace jax_deform::cpu {
namespace {

constexpr int kFewChannels = 3;

using Floats = Vector<float>;

// Each form of the loops costs build time, so half precision has only the usual supports.
constexpr bool IsCompiled(int element_bytes, int support) {
  return element_bytes == 4 || (element_bytes == 2 && (support == 2 || support == 4));
}

template <class T>
JD_INLINE bool HasFewChannels(const Footprints<T>& f, Dtype dtype) {
  return f.width <= kFewChannels && f.pixels_are_adjacent && IsCompiled(SizeOf(dtype), f.support);
}

// For an image that HasFewChannels, calls body(support, channels, image) with the first two as constants.
template <class T, class Body>
JD_INLINE void WithFewChannels(const Footprints<T>& f, Dtype dtype, const void* image, const Body& body) {
  WithImage<T>(dtype, image, [&](auto* pixels) {
    WithConstant<1, kMaxSupport>(f.support, [&](auto support) {
      if constexpr (IsCompiled(sizeof *pixels, support))
        WithConstant<1, kFewChannels>(f.width, [&](auto width) { body(support, width, pixels); });
    });
  });
}

// Starts fetching a cold image. Neighbouring samples mostly share cache lines, and earlier blocks have mostly read all
// the rows but the last.
template <int kSupport, int kChannels, class Storage>
JD_INLINE void FetchLastRows(const Footprints<float>& f, const Storage* image) {
  const int* const starts = f.rows[f.row_count - 1].element;
  for (Index s = 0; f.image_is_cold && s < f.count; s += 4) {
    __builtin_prefetch(image + starts[s]);
    if (kChannels > 1) __builtin_prefetch(image + starts[s + 2] + kSupport * kChannels - 1);
  }
}

// Reads one row of the vector of samples that starts at sample `s`. `corners` is [step along the row][channel].
template <int kSupport, int kChannels, class Storage>
JD_INLINE void ReadRow(const Footprints<float>& f, const Storage* image, int row, Index s, Floats* corners) {
  constexpr int N = kLanes<float>, kLength = kSupport * kChannels;
  const int* const starts = f.rows[row].element + s;
  if (kSupport == 1 || __builtin_expect(f.rows_are_whole, true) ||
      !Any(Load<N>(f.across[kSupport - 1].element + s) - (kLength - kChannels)))
    return GatherRuns<kLength>(image, starts, corners);
  // A row wraps around the image, or the image is narrower than the filter.
  Floats apart[kLength];
  _Pragma("GCC unroll 1") for (int step = 0; step < kSupport; ++step) {
    int moved[N];
    Store(moved, Load<N>(starts) + (step ? Load<N>(f.across[step].element + s) : Vector<int, N>{}));
    GatherRuns<kChannels>(image, moved, apart + step * kChannels);
  }
  JD_UNROLL
  for (int i = 0; i < kLength; ++i) corners[i] = apart[i];
}

// Calls body(sample, column, samples) for the runs of samples from `first` on whose columns follow one another.
template <class Body>
JD_INLINE void ForEachColumnRun(const Footprints<float>& f, Index first, const Body& body) {
  for (; first < f.count; first += f.column_run)
    body(first, f.column[first], Min<Index>(f.column_run, f.count - first));
}

JD_INLINE void CopyFloats(const float* from, Index count, float* to) {
  ForEachVector<kLanes<float>>(count, [&](Index i, auto n) JD_INLINE_LAMBDA { Store(to + i, Load<n>(from + i)); });
}

}  // namespace
}  // namespace jax_deform::cpu
