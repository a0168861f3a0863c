// The inner loops that convert, locate and sample.
#pragma once

#include "common/buffer.h"
#include "common/coordinates.h"
#include "cpu/runtime/rows.h"

namespace jax_deform::cpu {

// Loops over samples run to a multiple of this, so that they need no remainder in any instruction set.
constexpr int kSampleAlignment = 16;

// One dot product for each corner, in fours.
JD_HOST_DEVICE constexpr int DotsPerSample(int rank) { return rank == 3 ? 8 : 4; }

// A cubic sample reads two pairs of pixels along each axis. So it is located, read and scattered as 2^n consecutive
// points, its parts, each with the corners of a linear sample one pixel lower or higher. Only their weights differ.
JD_HOST_DEVICE int PartsPerSample(const Geometry& geometry) { return geometry.cubic ? 1 << geometry.rank : 1; }

// 1 if a corner or a part is the higher one along `axis`. The first axis is the highest bit of its number.
JD_HOST_DEVICE constexpr int SideOf(int number, int axis, int rank) { return number >> (rank - 1 - axis) & 1; }

// Beyond an edge, a linear sample's two neighbours are one pixel. It then takes all the weight in one exact term.
template <class Real>
JD_HOST_DEVICE Real FractionOf(Neighbours<Real> found, bool cubic) {
  return ((found.low == found.high) & !cubic) ? found.fraction - found.fraction : found.fraction;
}

// For each sample, the pixel and the weight of each corner: [corner][stride]. The weight includes the mask.
// A corner outside the image, or one that the interpolation gives no weight, is kOutside.
template <class T>
struct Corners {
  int* pixel;
  T* weight;
  Index stride;

  JD_HOST_DEVICE Corners From(Index sample) const { return {pixel + sample, weight + sample, stride}; }
};

// What a block's points have in common with those of other blocks. Arrays marked [axis] have rows of `stride` elements.
struct Pattern {
  const int *step, *size;  // [axis]: the distance from the window at the origin, and the extent of the point's level
  const int* first_pixel;  // of the point's level
  Index stride;
};

// The samples of a few consecutive output pixels, in the order (pixel, group, tap).
// Arrays marked [axis] or [corner] have rows of `corners.stride` elements.
template <class T>
struct Points {
  int rank;  // These three are the geometry's.
  bool cubic;
  const int* derivatives;
  int count;
  Pattern pattern;
  T *offset, *mask;    // as in their operands
  int *low, *high;     // [axis]
  T* fraction;         // [axis]
  int* neighbour;      // [corner]: like corners.pixel, but with the weightless corners, which derivatives need
  uintptr_t* address;  // [corner]: scratch
  Corners<T> corners;
};

struct Channels {
  int count, groups, taps;

  JD_HOST_DEVICE int width() const { return count / groups; }
  JD_HOST_DEVICE int points() const { return groups * taps; }  // of one output pixel
};

// Groups of at most this many channels have loops of their own.
constexpr int kFewChannels = 4;

// The part of dx that one task adds to: a range of its channels, in a range of its pixels.
struct Share {
  int first_channel, end_channel, first_pixel, end_pixel;
};

struct Image {
  const void *data, *zeros;  // `zeros` is one pixel, which stands in for corners that are outside
  Dtype dtype;
};

// The channels of each tap of each pixel. A `tap_stride` of 0 means that the taps are summed.
template <class T>
struct Columns {
  T* data;
  Index pixel_stride, tap_stride;
};

// `sink` takes the terms that belong elsewhere. It has kSinkSlack more elements than a pixel does.
constexpr int kSinkSlack = 1024;
template <class T>
struct ScatterScratch {
  Rows<uintptr_t> address;  // [corner], for at least one pixel's points
  T* sink;
  int* list;  // Null unless the share is a thin band of pixels. It has room for as many points as `address`.
};

template <class T>
constexpr Dtype kDtypeOf = sizeof(T) == 8 ? Dtype::kFloat64 : Dtype::kFloat32;

template <class T>
struct SamplingRoutines {
  void (*read)(Dtype dtype, const void* from, Index count, T* to);
  void (*write)(const T* from, Index count, Dtype dtype, void* to);
  // The same for rows of `width` elements, which are `stride` elements apart in the operand.
  void (*read_rows)(Dtype dtype, const void* from, Index stride, Index rows, Index width, Rows<T> to);
  void (*write_rows)(Rows<const T> from, Index rows, Index width, Dtype dtype, void* to, Index stride);
  bool (*are_finite)(Rows<const T> values, Index rows, Index width);

  // Repeats each cubic sample's offset, and its mask if there is one, for each of its parts.
  void (*split)(const Points<T>& points, bool masked);
  // Fills low, high and fraction. Returns false, leaving them undefined, if a periodic axis has a far offset.
  bool (*locate)(const Points<T>& points, const int* window_start, const Boundary* boundary);
  // Fills corners from those, and neighbour unless it is null.
  void (*weigh)(const Points<T>& points);

  // Stores the samples, or their sums over the taps.
  void (*sample)(const Points<T>& points, Channels channels, Image image, Columns<T> out);
  // Gives each sample's gradients, laid out like offset and mask, and stores the samples unless `out.data` is null.
  // `dots` is scratch for DotsPerSample values a sample.
  void (*differentiate)(const Points<T>& points, Channels channels, Image image, Columns<const T> cotangent,
                        Columns<T> out, T* dots, T* doffset, T* dmask);
  // Adds the cotangent of `pixels` output pixels to `dx`, whose rows start at the share's first channel.
  void (*scatter)(int rank, Corners<T> corners, int pixels, Channels channels, Share share, Columns<const T> cotangent,
                  Rows<T> dx, ScatterScratch<T> scratch);
};

}  // namespace jax_deform::cpu
