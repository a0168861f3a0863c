// The image's gradient from the sorted list. A thread takes one lane of a tile of pixels, and walks the cells that
// touch the tile, a row of three at a time. In 2-D a cotangent is thus read 2.25 times, and not 4.
#include "cuda/dispatch.h"
#include "cuda/sorted/cells.h"
#include "cuda/sorted/steps.h"
#include "cuda/sorted/tile_sums.h"

namespace jax_deform::cuda {
namespace {

constexpr int kBlockSize = 128;

// 6 blocks leave a thread 80 registers, for the tile's sums and the cotangents in flight.
template <int kRank>
constexpr int kBlocksPerProcessor = kRank == 3 ? 3 : 6;

// Adds one row of the cells around a tile. `sides` says which, along each axis but the last. `first_cell` is the first
// of the tile's example, group and level.
template <class L, int kRank>
JD_DEVICE void AddRow(const Geometry& geometry, const Tile<kRank>& tile, uint32_t first_cell, const int* sides,
                      TileSums<L, kRank>& to) {
  constexpr int kLast = kRank - 1;
  int index[kRank] = {}, pixels = ~0;
  JD_UNROLL
  for (int axis = 0; axis < kLast; ++axis) {
    const bool at_seam = sides[axis] == kAfter && tile.EndsAtSeam(geometry, axis);
    if (sides[axis] == kAfter && tile.Overhangs(geometry, axis) && !at_seam) return;
    index[axis] = at_seam ? 0 : tile.first[axis] + sides[axis];
    JD_UNROLL
    for (int pixel = 0; pixel < 1 << kRank; ++pixel) {
      if (!Reaches(sides[axis], IsHigh<kRank>(pixel, axis))) pixels &= ~(1 << pixel);
    }
  }

  const uint32_t row = first_cell + CellInLevel<kRank>(geometry.levels[tile.level], index);
  const uint32_t* const starts = to.list.cell_starts + (row + tile.first[kLast]);
  Run run{starts[0], starts[1], starts[2], starts[tile.Overhangs(geometry, kLast) ? 2 : 3], pixels};
  // The cell at a seam lies elsewhere in the list, so it is a second run. A loop keeps one copy of the machine code.
  JD_NO_UNROLL
  for (bool seam_is_left = tile.EndsAtSeam(geometry, kLast);; seam_is_left = false) {
    to.Add(run);
    if (!seam_is_left) return;
    run.start = run.inside = run.after = to.list.cell_starts[row];
    run.end = to.list.cell_starts[row + 1];
  }
}

template <class L>
struct PixelArrays {
  const typename L::Element* cotangent;
  const typename L::Real* so_far;  // or null
  void* dx;
  bool round_dx;  // to the cotangent's dtype
  uint32_t examples, tiles_per_example;
};

template <class L, int kRank>
__global__ void __launch_bounds__(kBlockSize, kBlocksPerProcessor<kRank>)
    SumPixels(const __grid_constant__ Geometry geometry, const __grid_constant__ ImageLayout image,
              const __grid_constant__ ColumnsLayout layout, const __grid_constant__ Cells cells,
              const __grid_constant__ SortedList list, const PixelArrays<L> arrays) {
  const uint64_t thread = uint64_t{blockIdx.x} * kBlockSize + threadIdx.x;
  const uint32_t lanes = image.channels / L::kCount, tile_number = static_cast<uint32_t>(thread / lanes);
  const uint32_t example = tile_number / arrays.tiles_per_example;
  if (example >= arrays.examples) return;
  const uint32_t channel = (static_cast<uint32_t>(thread) - tile_number * lanes) * L::kCount;
  const uint32_t group = channel / image.group_width;
  const Tile<kRank> tile = Tile<kRank>::At(geometry, tile_number - example * arrays.tiles_per_example);
  const uint32_t first_cell = cells.First(example, group, tile.level);

  TileSums<L, kRank> pixels{
      list, layout, arrays.cotangent + layout.Channel(channel), channel - group * image.group_width, {}};
  JD_NO_UNROLL
  for (int plane = 0; plane < (kRank == 3 ? kSides : 1); ++plane) {
    // Unrolled, a row's loop has no instructions for the pixels that the row does not reach.
    JD_UNROLL
    for (int row = 0; row < (kRank > 1 ? kSides : 1); ++row) {
      const int sides[] = {kRank == 3 ? plane : row, row};
      AddRow(geometry, tile, first_cell, sides, pixels);
    }
  }
  JD_UNROLL
  for (int axis = 0; axis < kRank; ++axis) {
    if (tile.EndsAtSeam(geometry, axis) && tile.Overhangs(geometry, axis)) pixels.FoldOddPixels(axis);
  }

  JD_UNROLL
  for (int i = 0; i < 1 << kRank; ++i) {
    const int pixel = tile.Pixel(geometry, i);
    if (pixel == kOutside) continue;
    const uint64_t element = example * image.example_size + uint64_t{image.channels} * pixel + channel;
    if (arrays.so_far) pixels.sums[i].Add(1, L::Load(arrays.so_far + element));
    if (arrays.round_dx) {
      pixels.sums[i].Store(static_cast<typename L::Element*>(arrays.dx) + element);
    } else {
      pixels.sums[i].Store(static_cast<typename L::Real*>(arrays.dx) + element);
    }
  }
}

}  // namespace

void QueueSumPixels(Stream stream, const Gather& gather, const SortedList& list) {
  WithLaneAndRank(gather, [&](auto lane, auto rank) {
    using L = decltype(lane);
    constexpr int kRank = decltype(rank)::value;
    const Geometry& geometry = gather.geometry;
    uint32_t tiles = 0;
    for (int level = 0; level < geometry.level_count; ++level) tiles += TilesOf<kRank>(geometry.levels[level]);
    const PixelArrays<L> arrays{static_cast<const typename L::Element*>(gather.columns.data),
                                static_cast<const typename L::Real*>(gather.dx_so_far.data),
                                gather.dx.data,
                                gather.dx.dtype == gather.columns.dtype,
                                static_cast<uint32_t>(gather.dx.examples),
                                tiles};
    Launch(SumPixels<L, kRank>, gather.dx.examples * tiles * (gather.channels / L::kCount), kBlockSize, stream,
           geometry, ImageLayout(gather), ColumnsLayout(gather), Cells(gather), list, arrays);
  });
}

}  // namespace jax_deform::cuda
