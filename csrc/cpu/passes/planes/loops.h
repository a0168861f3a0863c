// The inner loops of the planes passes.
//
// A sample reads a cell: two pixels along each axis. Here a cell always lies inside the image. One that would hang over
// the border is moved inward, and its weights are moved with it, so the pixels that it should not read weigh zero. A
// sample is then one index for each row of its cell, and its weights, and no loop tests a corner. But zero times a NaN
// is NaN, so the passes give up when they meet a value that is not finite.
#pragma once

#include "cpu/simd/routines.h"

namespace jax_deform::cpu {

// The most samples in a block. Arrays have fixed strides, so that a loop needs one register to address them all.
constexpr int kBlockSamples = 256, kCellStride = kBlockSamples + kSampleAlignment;

// What the samples of all blocks have in common. samples/blocks.h says how a block lays the pattern.
struct CellPattern {
  static constexpr int kStride = kBlockSamples + kCellStride;

  int step[kMaxRank][kStride];       // from the first window to the sample's tap
  int last_cell[kMaxRank][kStride];  // the size of the sample's level, less 2
  int pitch[kMaxRank][kStride];      // the elements from one pixel to the next
  int first[kStride];                // the element where the sample's level and group start
  int column[kCellStride];           // where its column or its cotangent starts, counted from the block's first
};

// A block's samples, in the order (pixel, group, tap).
struct Cells {
  int row[1 << (kMaxRank - 1)][kCellStride];  // the element where each row of the cell starts
  float weight[1 << kMaxRank][kCellStride];   // of each corner, with the mask
  // For gradients. Along each axis: the weights of the two pixels, and then the slopes of those weights.
  float factor[kMaxRank][4][kCellStride];
};

struct CellBlock {
  const CellPattern* pattern;
  Cells* cells;
  int rank, width, count;  // `width` counts a group's channels, and `count` the samples
  Index pixel_stride;
  const float *offset, *mask;  // Both can be read to a multiple of kSampleAlignment samples.
};

// A range of a plane's elements. It must hold whole rows of the image.
struct Extent {
  int first, end;
};

// The widths that the loops are compiled for. Each costs build time.
JD_HOST_DEVICE constexpr bool IsPlaneWidth(int width) {
  return width <= 4 || width == 8 || width == 16 || width == 32 || width == 64;
}

struct PlaneLoops {
  // Fills the cells, and their factors if `slopes`. Returns false if an offset or a mask is not finite.
  bool (*locate)(const CellBlock& block, int phase, const int* window_start, const Boundary* boundary, bool slopes);
  // The elements at which the cells' rows start.
  Extent (*extent)(const CellBlock& block);

  // Stores the sum of each `summed` consecutive samples at the column of the first.
  void (*sample)(const CellBlock& block, Dtype dtype, const void* plane, int summed, float* columns);
  // The next two need a plane of one channel to be contiguous.
  //
  // Gives each sample's gradients, laid out like offset and mask. Unless `columns` is null, stores the samples there,
  // which may be over their cotangent. Unless `dplane` is null, does to it what `scatter` would. `dots` is scratch for
  // DotsPerSample values a sample. Returns false if a pixel or a cotangent was not finite.
  bool (*differentiate)(const CellBlock& block, const float* plane, const float* cotangent, float* columns,
                        float* dplane, float* dots, float* doffset, float* dmask);
  // Adds the cotangent to the plane, in the order (sample, corner). With a `band`, it touches no element outside it.
  void (*scatter)(const CellBlock& block, const float* cotangent, float* plane, const Extent* band);
};

JD_DECLARE_LOOPS(PlaneLoops, kPlaneLoops);

}  // namespace jax_deform::cpu
