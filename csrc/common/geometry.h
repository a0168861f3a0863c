// Where each tap of each output pixel lies before its offset moves it. A tap is one position in a window. This mirrors
// jax_deform/_core/geometry.py.
#pragma once

#include <cstdint>

#include "common/check.h"
#include "common/filter.h"

namespace jax_deform {

constexpr int kMaxRank = 3;
constexpr int kMaxLevels = 64;
// These limits keep coordinates, pixel numbers and indices into one output pixel's samples within 32 bits.
constexpr int kMaxCoordinate = 1 << 29;
constexpr int kMaxPixels = INT32_MAX;
constexpr int kMaxColumn = 1 << 27;

enum class Boundary : int { kZeros, kEdge, kWrap, kReflect, kSymmetric };

// One map of a feature pyramid, with the taps that read it. An image holds its levels' pixels end to end. Only
// attention has more than one level.
struct Level {
  int shape[kMaxRank];
  int first_pixel, first_tap;
};

// Only the first `rank` entries of each array are set.
struct Geometry {
  int rank, level_count;
  int input_pixels, output_pixels, taps;
  int output_shape[kMaxRank], kernel_shape[kMaxRank], strides[kMaxRank], pad_low[kMaxRank], dilation[kMaxRank];
  Boundary boundary[kMaxRank];
  Filter filters[kMaxRank];  // They all have one support.
  Level levels[kMaxLevels];

  JD_HOST_DEVICE int support() const { return filters[0].support; }
  // How many pixels a sample reads.
  JD_HOST_DEVICE int corners() const { return ToTheRank(support()); }
  JD_HOST_DEVICE int ToTheRank(int count) const { return count * (rank > 1 ? count : 1) * (rank > 2 ? count : 1); }

  JD_HOST_DEVICE int LevelNumber(int tap) const {
    int level = level_count - 1;
    while (levels[level].first_tap > tap) --level;
    return level;
  }
  JD_HOST_DEVICE const Level& LevelOf(int tap) const { return levels[LevelNumber(tap)]; }

  // Along an axis, a tap lies at WindowStart of its output pixel's index plus TapStep of its own index in the window.
  JD_HOST_DEVICE int WindowStart(int axis, int index) const { return index * strides[axis] - pad_low[axis]; }
  JD_HOST_DEVICE int TapStep(int axis, int index) const { return index * dilation[axis]; }
};

// The row-major coordinates of `index`.
template <int kRank>
JD_HOST_DEVICE void Unravel(int index, const int* shape, int* coordinates) {
  for (int axis = kRank - 1; axis > 0; --axis) {
    coordinates[axis] = index % shape[axis];
    index /= shape[axis];
  }
  coordinates[0] = index;
}

// A handler's attributes as they arrive. `levels` holds each level's shape in turn. `filters` holds each axis's
// polynomials in turn, as integers that are to be divided by `filter_denominator`.
struct GeometryAttributes {
  Dims levels, level_taps, output_shape, kernel_shape, strides, pad_low, dilation, boundary, filters,
      filter_denominator, never_negative;
};

// Throws std::invalid_argument if the attributes disagree or pass a limit.
Geometry MakeGeometry(const GeometryAttributes& attributes);

// The same from `get(name)`, which returns one attribute.
template <class Get>
Geometry ReadGeometry(const Get& get) {
  return MakeGeometry({get("levels"), get("level_taps"), get("output_shape"), get("kernel_shape"), get("strides"),
                       get("pad_low"), get("dilation"), get("boundary"), get("filters"), get("filter_denominator"),
                       get("never_negative")});
}

}  // namespace jax_deform
