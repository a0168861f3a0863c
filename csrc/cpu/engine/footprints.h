// The sampling engine's data, and the tables of its inner loops. Every algorithm that interpolates uses this engine.
//
// A sample is the image's value at one tap's position, for one group of channels. Its corners are the pixels that the
// filter reads, and together they are its footprint. A footprint is made of rows, which run along the image's last
// axis. Filters are separable, so a corner's address is its row's plus a step along the row, and its weight is a
// product too.
//
// A footprint that hangs over the image's border is moved inside, and its weights go to the pixels that the boundary
// names. The other corners get a weight of zero, so the loops need no branch. Zero times an inf or a NaN is NaN,
// however. So when a block of samples meets such a value, the loops run again in their "careful" form, which skips the
// corners of weight zero and otherwise does the same arithmetic.
//
// Every loop sums in one order, whatever the number of channels. With a support of 2, as in linear interpolation, it
// adds the weighted corners one by one. With any other, it first sums down the rows and then along them, which takes
// far fewer weights.
#pragma once

#include "common/geometry.h"
#include "cpu/simd/routines.h"

namespace jax_deform::cpu {

// The engine takes up to kBlockSamples samples at a time. Loops that run across samples round their number up to a
// multiple of kSampleAlignment, so that no instruction set needs a remainder loop.
constexpr int kBlockSamples = 256, kSampleAlignment = 16, kSlotLength = kBlockSamples + kSampleAlignment;

// For each sample of a block: one of the pixels that the filter reads along one axis, or one row of the footprint.
//
// Locating a block is bound by its stores, so only a block that is located "in detail" has all of these. Gradients and
// the careful loops need the detail.
template <class T>
struct Slot {
  // In a row, the index of the row's first corner. Along the last axis, the step from that corner; the first is not
  // stored.
  int element[kSlotLength];
  // Weights times the mask. With a support of 2, a row has those of its two corners. With any other support, a slot of
  // the last axis has its own weight in the first array.
  T masked[2][kSlotLength];
  // The weight without the mask, which is NaN if the offset is not finite. A row has it always, unless the support
  // is 2.
  T weight[kSlotLength];
  T slope[kSlotLength];  // the derivative of an axis's weight in the position; a detail
};

// The footprints of a block's samples, in the order (output pixel, group, tap).
template <class T>
struct Footprints {
  int count, rank, support, row_count;
  int width;  // the channels of a group
  // Corner indices are multiplied by `scale`. That is 1, except in an image whose elements an int cannot number.
  Index scale;
  bool pixels_are_adjacent;  // whether the image has only this group
  // Whether the image is large and its pixels are seldom read twice, so that most corners come from beyond the L2
  // cache.
  bool image_is_cold;
  Slot<T>* axes;    // [axis][support]
  Slot<T>* rows;    // [row_count]
  Slot<T>* across;  // [support]: the last of `axes`
  const T* mask;
  const Index* column;  // where each sample's channels start in the block's result or cotangent
  bool rows_are_whole;  // whether every row is `support` consecutive pixels
  int column_run;       // The samples' channels are contiguous in runs of this many samples.

  JD_HOST_DEVICE int Step(int step, Index s) const { return step ? across[step].element[s] : 0; }
};

// What the geometry says of each sample, for the pattern of output pixels that samples/blocks.h describes. The arrays
// marked [axis] have rows of `stride` elements, except that those of `step` have `step_stride`.
struct Pattern {
  const int* step;   // [axis]: the tap's position, counted from the start of the block's first window
  const int* size;   // [axis]: the number of pixels in the sample's level
  const int* pitch;  // [axis]: the difference between the indices of two neighbouring pixels
  const int* first;  // the index of the first pixel of the sample's level and group
  Index stride, step_stride;
  int window_start[kMaxRank];
};

// One axis's filter and boundary. The polynomials are those of the weights, and then those of their slopes.
template <class T>
struct AxisRule {
  Boundary boundary;
  bool fits_filter;  // whether the axis has at least as many pixels as the filter, in every level
  T least_weight;    // 0 if the filter is never negative, and otherwise minus infinity
  T polynomials[2][kMaxSupport][kMaxSupport];
};

// A range of corner indices.
struct Band {
  int first, end;
};

JD_HOST_DEVICE bool Contains(Band outer, Band inner) { return inner.first >= outer.first && inner.end <= outer.end; }

template <class T>
struct LocateLoops {
  // Fills the footprints. Offsets are clamped to kFarOffset. Returns false if any was further than that, or was NaN.
  bool (*locate)(Footprints<T>& footprints, const Pattern& pattern, const AxisRule<T>* rules, const T* offsets,
                 bool in_detail);
  // A band that holds every corner.
  Band (*reach)(const Footprints<T>& footprints);
};

// Stores the sum of each run of `summed` samples at the column of the run's first sample. If the result is false,
// the same call must be repeated with `careful`.
template <class T>
using SampleLoop = bool (*)(const Footprints<T>& footprints, Dtype dtype, const void* image, int summed, T* columns,
                            bool careful);

template <class T>
struct GradientScratch {
  T *doffset, *dmask;      // laid out like the offset and the mask
  T (*dots)[kSlotLength];  // scratch for each corner's dot product with the cotangent
};

// Computes the gradients of the samples' offsets and masks. Unless `columns` is null, it also stores the samples there.
// `columns` may be the same array as `cotangent`. Unless `dx` is null, it does to dx what a ScatterLoop that has no
// band and is not careful would do, which saves a second visit. If the result is true, the cotangent was finite.
template <class T>
using DifferentiateLoop = bool (*)(const Footprints<T>& footprints, Dtype dtype, const void* image, const T* cotangent,
                                   T* columns, T* dx, const GradientScratch<T>& gradients);

// Adds each sample's cotangent to its corners, in the order of the samples. Unless `band` is null, corners outside the
// band are left alone. `careful` must be set unless all the offsets, masks and cotangents are finite.
template <class T>
using ScatterLoop = void (*)(const Footprints<T>& footprints, const T* cotangent, T* dx, const Band* band,
                             bool careful);

JD_DECLARE_LOOPS(ForBothTypes<LocateLoops>, kLocateLoops);
JD_DECLARE_LOOPS(ForBothTypes<SampleLoop>, kSampleLoops);
JD_DECLARE_LOOPS(ForBothTypes<DifferentiateLoop>, kDifferentiateLoops);
JD_DECLARE_LOOPS(ForBothTypes<ScatterLoop>, kScatterLoops);

}  // namespace jax_deform::cpu
