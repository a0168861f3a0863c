// Reads a bin from the operands, and finds the pixels under it.
#pragma once

#include <limits>

#include "cpu/algorithms/pool/axis_weights.h"
#include "cpu/runtime/long_sum.h"

namespace jax_deform::cpu::pool {

constexpr int kPixelsPerBin = 16;  // This guess serves to share out work, and to tell when sums are long.

inline int UsefulThreads(const Pooling& p) {
  // Waking a thread costs about as much as pooling kChannelsPerThread channels of one bin.
  constexpr double kChannelsPerThread = 1 << 15, kChannelsPerGroup = 64;
  const double work = (p.channels + kChannelsPerGroup * p.groups) * p.bins * p.images + p.dx.size() / kPixelsPerBin;
  return static_cast<int>(std::clamp<double>(work / kChannelsPerThread, 1, kMaxThreads));
}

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

// Calls body(element, weight) for each pixel of a region that has a weight.
template <class T, class Body>
void ForEachPixel(const Region<T>& region, const Body& body) {
  for (int i = 0; i < region.rows.count; ++i) {
    for (int j = 0; j < region.columns.count; ++j) {
      if (region.rows.weight[i] == 0 || region.columns.weight[j] == 0) continue;
      body(region.rows.index[i] * region.row_stride + region.columns.index[j] * region.column_stride,
           region.rows.weight[i] * region.columns.weight[j]);
    }
  }
}

// Stores the weighted sum of a region's pixels, for each channel. A region with a long side is summed in parts, which
// are added in `totals`.
template <class T>
void SumRegion(const PoolLoops<T>& loops, const Region<T>& region, Dtype dtype, const void* image, T scale, T* sums,
               double* totals) {
  if (region.rows.count <= kShortSum && region.columns.count <= kShortSum)
    return loops.sum(region, dtype, image, scale, sums);
  const auto part_of = [](AxisPixels<T> line, int first) {
    return AxisPixels<T>{line.index + first, line.weight + first, std::min(kShortSum, line.count - first)};
  };
  std::fill_n(totals, region.channels, 0.0);
  Region<T> part = region;
  for (int i = 0; i < region.rows.count; i += kShortSum) {
    for (int j = 0; j < region.columns.count; j += kShortSum) {
      part.rows = part_of(region.rows, i), part.columns = part_of(region.columns, j);
      loops.sum(part, dtype, image, scale, sums);
      for (int c = 0; c < region.channels; ++c) totals[c] += sums[c];
    }
  }
  for (int c = 0; c < region.channels; ++c) sums[c] = static_cast<T>(totals[c]);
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
  bool is_own() const { return Coordinate(p_.grid, grid_ + kGridPlane) != kOtherCall; }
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
  AxisWeights<T> rows, columns;
  T *cotangent, *sums;
  double* totals;  // for SumRegion

  Scratch(const Pooling& p, Arena& arena)
      : rows(p, 0, arena),
        columns(p, 1, arena),
        cotangent(arena.Take<T>(p.channels)),
        sums(arena.Take<T>(p.channels)),
        totals(arena.Take<double>(p.channels / p.groups)) {}

  // Fills `rows` and `columns`. Returns the weight of each sample in the bin's mean, or NaN if the bin's position is
  // not finite.
  T Find(const Bin& bin, int group, bool with_slopes = false) {
    const Steps down = bin.Along(0, group), across = bin.Along(1, group);
    if (!down.IsFinite() || !across.IsFinite()) return std::numeric_limits<T>::quiet_NaN();
    return static_cast<T>(1 / (rows.Find(down, with_slopes) * columns.Find(across, with_slopes)));
  }
};

}  // namespace jax_deform::cpu::pool
