// A tile is the pixels that one thread sums: 2 along each axis, starting at an even one.
//
// Along an axis, three cells touch a tile. The cell before it reaches only the even pixel, the cell inside it reaches
// both, and the cell after it reaches only the odd pixel. A tile's pixels are numbered as the list's corners are.
#pragma once

#include "cuda/sample.h"

namespace jax_deform::cuda {

enum Side : int { kBefore, kInside, kAfter, kSides };

JD_DEVICE constexpr bool Reaches(int side, bool odd_pixel) { return side != (odd_pixel ? kBefore : kAfter); }

template <int kRank>
JD_HOST_DEVICE uint32_t TilesOf(const Level& level) {
  uint32_t tiles = 1;
  for (int axis = 0; axis < kRank; ++axis) tiles *= CeilDiv(level.shape[axis], 2);
  return tiles;
}

template <int kRank>
struct Tile {
  int level, first[kRank];

  // `index` counts through the levels of one image.
  static JD_DEVICE Tile At(const Geometry& geometry, uint32_t index) {
    Tile tile{};
    while (index >= TilesOf<kRank>(geometry.levels[tile.level])) index -= TilesOf<kRank>(geometry.levels[tile.level++]);
    JD_UNROLL
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const uint32_t tiles = CeilDiv(geometry.levels[tile.level].shape[axis], 2);
      tile.first[axis] = static_cast<int>(index % tiles * 2);
      index /= tiles;
    }
    return tile;
  }

  // Whether the odd pixel along this axis lies past the end of the level.
  JD_DEVICE bool Overhangs(const Geometry& geometry, int axis) const {
    return first[axis] + 1 == geometry.levels[level].shape[axis];
  }

  // Under "wrap", cell 0 comes after the last tile. That cell's odd corner is the last pixel, even if the tile
  // overhangs, so the sum of an overhanging pixel then belongs to its even neighbour.
  JD_DEVICE bool EndsAtSeam(const Geometry& geometry, int axis) const {
    return geometry.boundary[axis] == Boundary::kWrap && first[axis] + 2 >= geometry.levels[level].shape[axis];
  }

  // In the whole image, or kOutside where the tile overhangs.
  JD_DEVICE int Pixel(const Geometry& geometry, int number) const {
    const Level& own = geometry.levels[level];
    int pixel = 0;
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      if (IsHigh<kRank>(number, axis) && Overhangs(geometry, axis)) return kOutside;
      pixel = pixel * own.shape[axis] + first[axis] + IsHigh<kRank>(number, axis);
    }
    return own.first_pixel + pixel;
  }
};

}  // namespace jax_deform::cuda
