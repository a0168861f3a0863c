// Cells: the boxes between pixel centres. All samples in one cell have the same pixels as their corners.
//
// An axis of n pixels has cells 0 to n, and cell c has pixel c - 1 as its low side and pixel c as its high side.
// Cells 0 and n reach out to infinity under "edge". Under "wrap" they are one cell, numbered 0.
#pragma once

#include "common/coordinates.h"
#include "cuda/device.h"

namespace jax_deform::cuda {

// kOutside if the sample reads no pixel.
template <class Real>
JD_DEVICE int CellAlongAxis(const Neighbours<Real>& neighbours, int size) {
  if (neighbours.high == kOutside) return neighbours.low == kOutside ? kOutside : size;
  return neighbours.low == neighbours.high && neighbours.high > 0 ? size : neighbours.high;
}

// The sides that are one pixel along one axis. Side 2c is the low side of cell c, and side 2c + 1 its high side.
struct Sides {
  int first, count, end;

  static JD_DEVICE Sides Of(Boundary boundary, int pixel, int size) {
    const int before = boundary == Boundary::kEdge && pixel == 0;
    const int after = boundary == Boundary::kEdge && pixel == size - 1;
    return {2 * pixel + 1 - before, 2 + before + after, boundary == Boundary::kWrap ? 2 * size : 2 * size + 2};
  }

  JD_DEVICE int operator[](int i) const { return first + i == end ? 0 : first + i; }
};

// Numbers the cells of every example of dx, every offset group and every level, in that order.
struct CellNumbers {
  int groups, per_group, total;
  int level_starts[kMaxLevels];

  CellNumbers(const Geometry& geometry, int64_t examples, int groups) : groups(groups), level_starts{} {
    int64_t cells = 0;
    for (int level = 0; level < geometry.level_count; ++level) {
      level_starts[level] = static_cast<int>(cells);
      int64_t in_level = 1;
      for (int axis = 0; axis < geometry.rank; ++axis) in_level *= geometry.levels[level].shape[axis] + 1;
      cells += in_level;
    }
    Require(cells * groups <= (INT32_MAX - 1) / examples, "a reproducible gradient must have fewer than ", INT32_MAX,
            " cells, got ", examples, " images of ", cells * groups);
    per_group = static_cast<int>(cells);
    total = static_cast<int>(examples * groups * cells);
  }

  JD_DEVICE int First(int64_t example, int group, int level) const {
    return (static_cast<int>(example) * groups + group) * per_group + level_starts[level];
  }

  JD_DEVICE int GroupOf(int cell) const { return cell / per_group % groups; }
};

}  // namespace jax_deform::cuda
