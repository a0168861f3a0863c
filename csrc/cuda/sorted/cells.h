// Cells: the boxes between pixel centres. All samples in one cell have the same pixels as their corners.
//
// An axis of n pixels has cells 0 to n, and cell c has pixel c - 1 as its low side and pixel c as its high side.
// Under "wrap", cell 0 has the last pixel as its low side, and cell n is empty. The parts of a sample are sorted
// as separate samples.
#pragma once

#include "cuda/sample.h"

namespace jax_deform::cuda {

// A sample with its window, by its number in the call.
template <class Real, int kRank>
struct NumberedSample {
  Window<kRank> window;
  uint32_t tap;
  Sample<Real, kRank> sample;

  static JD_DEVICE NumberedSample At(const Windows& windows, uint32_t number) {
    const Division by_window = windows.taps.Divide(number >> windows.part_bits);
    const Window<kRank> window = windows.At<kRank>({}, by_window.quotient);
    const int part = number & ((1 << windows.part_bits) - 1);
    auto sample = Sample<Real, kRank>::Of(windows, window, by_window.remainder, part);
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      Span<Real>& span = sample.spans[axis];  // In a mirror image it runs against its cell.
      if (span.high != kOutside && span.low == span.high + 1) {
        span = {{span.high, span.low, 1 - span.fraction}, {span.weights.high, span.weights.low}};
      }
    }
    return {window, by_window.remainder, sample};
  }

  static JD_DEVICE uint32_t GroupOf(const Windows& windows, uint32_t number) {
    return windows.groups.Divide(windows.taps.Divide(number >> windows.part_bits).quotient).remainder;
  }
};

// Along one axis. One of the span's pixels must be inside.
template <class Real>
JD_DEVICE int CellOf(const Span<Real>& span) {
  return span.high == kOutside ? span.low + 1 : span.high;
}

// `index` is the cell's along each axis.
template <int kRank>
JD_DEVICE uint32_t CellInLevel(const Level& level, const int* index) {
  uint32_t cell = 0;
  JD_UNROLL
  for (int axis = 0; axis < kRank; ++axis) cell = cell * (level.shape[axis] + 1) + index[axis];
  return cell;
}

// Of one image and offset group, in the levels before `level`.
inline int64_t CellsBefore(const Geometry& geometry, int level) {
  int64_t cells = 0;
  for (int i = 0; i < level; ++i) {
    int64_t in_level = 1;
    for (int axis = 0; axis < geometry.rank; ++axis) in_level *= geometry.levels[i].shape[axis] + 1;
    cells += in_level;
  }
  return cells;
}

inline int64_t CellsPerImage(const Gather& gather) {
  return gather.groups * CellsBefore(gather.geometry, gather.geometry.level_count);
}

// Numbers the cells of every example of dx, every offset group and every level, in that order.
struct Cells {
  uint32_t groups, per_group;
  uint32_t total;  // also the cell of a sample that reads no pixel
  uint32_t level_starts[kMaxLevels] = {};

  explicit Cells(const Gather& gather)
      : groups(gather.groups),
        per_group(CellsPerImage(gather) / groups),
        total(gather.dx.examples * CellsPerImage(gather)) {
    for (int i = 0; i < gather.geometry.level_count; ++i) level_starts[i] = CellsBefore(gather.geometry, i);
  }

  JD_DEVICE uint32_t First(uint32_t example, uint32_t group, int level) const {
    return (example * groups + group) * per_group + level_starts[level];
  }

  template <class Real, int kRank>
  JD_DEVICE uint32_t Of(const Geometry& geometry, uint32_t example, uint32_t group,
                        const Sample<Real, kRank>& sample) const {
    int index[kRank];
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      const Span<Real>& span = sample.spans[axis];
      if (span.low == kOutside && span.high == kOutside) return total;
      index[axis] = CellOf(span);
    }
    return First(example, group, sample.level) + CellInLevel<kRank>(geometry.levels[sample.level], index);
  }
};

}  // namespace jax_deform::cuda
