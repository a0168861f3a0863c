// Reads a bin from the operands, and finds the pixels under it.
#pragma once

#include <limits>

#include "cpu/passes/pool/footprint.h"
#include "cpu/runtime/long_sum.h"

namespace jax_deform::cpu::pool {

constexpr int kPixelsPerBin = 16;  // A guess, for sharing out work and for telling when sums are long.

inline double Coordinate(const Operand& operand, int64_t element) {
  return operand.dtype == Dtype::kFloat64 ? static_cast<const double*>(operand.data)[element]
                                          : static_cast<const float*>(operand.data)[element];
}

// Where one image starts in each operand. Finding a start takes divisions, which are too slow to repeat for each bin.
struct Starts {
  int64_t x, offset, mask, grid, cotangent, y, doffset, dmask;

  Starts(const Pooling& p, int64_t image)
      : x(p.x.Start(image)),
        offset(p.offset.Start(image)),
        mask(p.mask.Start(image)),
        grid(p.grid.Start(image)),
        cotangent(p.cotangent.Start(image)),
        y(p.y.Start(image)),
        doffset(p.doffset.Start(image)),
        dmask(p.dmask.Start(image)) {}
};

// Calls body(element, weight) for each pixel of a patch that has a weight.
template <class T, class Body>
void ForEachPixel(const Patch<T>& patch, const Body& body) {
  for (int i = 0; i < patch.rows.count; ++i) {
    for (int j = 0; j < patch.columns.count; ++j) {
      if (patch.rows.weight[i] == 0 || patch.columns.weight[j] == 0) continue;
      body(patch.rows.index[i] * patch.row_stride + patch.columns.index[j] * patch.column_stride,
           patch.rows.weight[i] * patch.columns.weight[j]);
    }
  }
}

// Stores the weighted sums of a patch's pixels. A long patch is taken in parts, which are added in `totals`.
template <class T>
void SumPatch(const PoolLoops<T>& loops, const Patch<T>& patch, Dtype dtype, const void* image, T scale, T* sums,
              double* totals) {
  if (patch.rows.count <= kShortSum && patch.columns.count <= kShortSum)
    return loops.sum(patch, dtype, image, scale, sums);
  const auto part_of = [](Line<T> line, int first) {
    return Line<T>{line.index + first, line.weight + first, std::min(kShortSum, line.count - first)};
  };
  std::fill_n(totals, patch.channels, 0.0);
  Patch<T> part = patch;
  for (int i = 0; i < patch.rows.count; i += kShortSum) {
    for (int j = 0; j < patch.columns.count; j += kShortSum) {
      part.rows = part_of(patch.rows, i), part.columns = part_of(patch.columns, j);
      loops.sum(part, dtype, image, scale, sums);
      for (int c = 0; c < patch.channels; ++c) totals[c] += sums[c];
    }
  }
  for (int c = 0; c < patch.channels; ++c) sums[c] = static_cast<T>(totals[c]);
}

// One bin of one image.
class Bin {
 public:
  Bin(const Pooling& p, const Starts& starts, int64_t number)
      : p_(p),
        offset_(starts.offset + number * p.groups * 2),
        mask_(starts.mask + number * p.groups),
        grid_(starts.grid + number * kGridFields) {}

  int plane() const {
    const double plane = Coordinate(p_.grid, grid_ + kGridPlane);
    return plane >= 0 && plane < p_.planes ? static_cast<int>(plane) : 0;
  }
  Steps Along(int axis, int group) const {
    const auto field = [&](int name) { return Coordinate(p_.grid, grid_ + name + axis); };
    const double count = field(kGridCount);
    return {Coordinate(p_.offset, offset_ + 2 * group + axis), field(kGridSize),
            p_.box_bins[axis] * std::max(count, 1.0), field(kGridFirst), count};
  }
  double Mask(int group) const { return p_.mask ? Coordinate(p_.mask, mask_ + group) : 1; }

 private:
  const Pooling& p_;
  int64_t offset_, mask_, grid_;
};

template <class T>
struct Scratch {
  Footprint<T> rows, columns;
  T *cotangent, *sums;
  double* totals;  // Of the parts of a long bin.

  Scratch(const Pooling& p, Arena& arena)
      : rows(p, 0, arena),
        columns(p, 1, arena),
        cotangent(arena.Take<T>(p.channels)),
        sums(arena.Take<T>(p.channels)),
        totals(arena.Take<double>(p.channels / p.groups)) {}

  // Fills the footprints. Returns the weight of each sample in the mean, or NaN if the bin is nowhere.
  T Find(const Bin& bin, int group, bool with_slopes = false) {
    const Steps down = bin.Along(0, group), across = bin.Along(1, group);
    if (!down.IsFinite() || !across.IsFinite()) return std::numeric_limits<T>::quiet_NaN();
    return static_cast<T>(1 / (rows.Find(down, with_slopes) * columns.Find(across, with_slopes)));
  }
};

}  // namespace jax_deform::cpu::pool
