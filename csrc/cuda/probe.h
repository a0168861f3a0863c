// From a sample's number to the pixels that it reads.
#pragma once

#include "common/coordinates.h"
#include "cuda/gather.h"
#include "cuda/lanes.h"

namespace jax_deform::cuda {

struct Sample {
  int64_t image;
  int pixel, tap, group;
};

// Samples are numbered in the order of the columns: by image, output pixel, tap and group.
JD_DEVICE Sample SampleAt(const Gather& gather, int64_t index, int taps) {
  const int per_pixel = taps * gather.groups, pixels = gather.geometry.output_pixels;
  const int64_t pixel = index / per_pixel, image = pixel / pixels;
  const int rest = static_cast<int>(index - pixel * per_pixel);
  return {image, static_cast<int>(pixel - image * pixels), rest / gather.groups, rest % gather.groups};
}

JD_DEVICE Sample SampleAt(const Gather& gather, int64_t index) { return SampleAt(gather, index, gather.geometry.taps); }

// Where a sample's `components` values start in an offset, a mask or a gradient of one.
template <int kRank>
JD_DEVICE int64_t ElementOf(const Gather& gather, const PerPixelOperand& operand, const Sample& sample,
                            int components) {
  int coordinates[kRank];
  Unravel<kRank>(sample.pixel, gather.geometry.output_shape, coordinates);
  int64_t element = operand.Start(sample.image) + (sample.group * gather.geometry.taps + sample.tap) * components;
  JD_UNROLL
  for (int axis = 0; axis < kRank; ++axis) element += coordinates[axis] * operand.pixel_strides[axis];
  return element;
}

// The host cannot check an origin, so it is clamped to keep the coordinate maths within 32 bits.
JD_DEVICE int MovedByOrigin(const Gather& gather, int axis, int base) {
  if (gather.origin == nullptr || gather.origin[axis] <= 0) return base;
  return gather.origin[axis] < kMaxCoordinate - base ? base + gather.origin[axis] : kMaxCoordinate;
}

// Inlining this for every axis of every kernel would multiply the time that nvcc takes.
template <class Real>
JD_DEVICE_CALL Neighbours<Real> LocateOnAxis(Boundary boundary, int base, Real offset, int size) {
  return Locate(boundary, base, offset, size);
}

template <class Real, int kRank>
JD_DEVICE void LocateSample(const Gather& gather, const Sample& sample, Neighbours<Real>* neighbours) {
  const Geometry& geometry = gather.geometry;
  const Level& level = geometry.LevelOf(sample.tap);
  const int64_t element = ElementOf<kRank>(gather, gather.offset, sample, kRank);
  int pixel[kRank], tap[kRank];
  Unravel<kRank>(sample.pixel, geometry.output_shape, pixel);
  Unravel<kRank>(sample.tap, geometry.kernel_shape, tap);
  JD_UNROLL
  for (int axis = 0; axis < kRank; ++axis) {
    const Boundary boundary = geometry.boundary[axis];
    const int size = level.shape[axis];
    const int base =
        MovedByOrigin(gather, axis, geometry.WindowStart(axis, pixel[axis]) + geometry.TapStep(axis, tap[axis]));
    if (std::is_same_v<Real, float> && gather.offset.dtype == Dtype::kFloat64) {
      const auto exact =
          LocateOnAxis(boundary, base, static_cast<const double*>(gather.offset.data)[element + axis], size);
      neighbours[axis] = {exact.low, exact.high, static_cast<Real>(exact.fraction)};
    } else {
      neighbours[axis] = LocateOnAxis(boundary, base, Read<Real>(gather.offset, element + axis), size);
    }
  }
}

template <class Real, int kRank>
JD_DEVICE Real MaskOf(const Gather& gather, const Sample& sample) {
  return gather.mask ? Read<Real>(gather.mask, ElementOf<kRank>(gather, gather.mask, sample, 1)) : Real{1};
}

// The first axis is the highest bit of a corner's number.
JD_DEVICE bool IsHigh(int corner, int axis, int rank) { return corner >> (rank - 1 - axis) & 1; }

template <class Real, int kAxes>
JD_DEVICE Real CornerWeight(const Real (&fraction)[kAxes], int corner, int rank = kAxes) {
  Real weight = 1;
  JD_UNROLL
  for (int axis = 0; axis < kAxes; ++axis) {
    if (axis < rank) weight *= IsHigh(corner, axis, rank) ? fraction[axis] : 1 - fraction[axis];
  }
  return weight;
}

// All that a lane needs of a sample. One thread works it out, and the others read it from shared memory.
template <class Real, int kRank>
struct Probe {
  static constexpr int kCorners = 1 << kRank;

  int64_t image_start, row;  // in x or dx, and in the columns
  int first_channel;
  int pixels[kCorners];  // or kOutside
  Real fraction[kRank], mask;

  static JD_DEVICE Probe Of(const Gather& gather, const Sample& sample) {
    Neighbours<Real> neighbours[kRank];
    LocateSample<Real, kRank>(gather, sample, neighbours);
    Probe probe;
    probe.image_start = (gather.x ? gather.x : gather.dx).Start(sample.image);
    probe.row = gather.columns.Row(sample.image, sample.pixel, sample.tap);
    probe.first_channel = sample.group * gather.group_width();
    probe.mask = MaskOf<Real, kRank>(gather, sample);
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) probe.fraction[axis] = neighbours[axis].fraction;

    const Level& level = gather.geometry.LevelOf(sample.tap);
    JD_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      int pixel = 0;
      JD_UNROLL
      for (int axis = 0; axis < kRank; ++axis) {
        const int index = IsHigh(corner, axis, kRank) ? neighbours[axis].high : neighbours[axis].low;
        pixel = index == kOutside || pixel == kOutside ? kOutside : pixel * level.shape[axis] + index;
      }
      probe.pixels[corner] = pixel == kOutside ? kOutside : level.first_pixel + pixel;
    }
    return probe;
  }

  // A corner of weight zero takes no part in a value, so that an inf or NaN does not cross it.
  JD_DEVICE bool Counts(int corner) const { return pixels[corner] != kOutside && CornerWeight(fraction, corner) != 0; }

  // `channel` counts from the start of the sample's group.
  JD_DEVICE int64_t InImage(const Gather& gather, int corner, int channel) const {
    return image_start + int64_t{pixels[corner]} * gather.channels + (first_channel + channel);
  }
  JD_DEVICE int64_t InColumns(const Gather& gather, int channel) const {
    return row + gather.columns.Channel(first_channel + channel);
  }

  // Zero unless `wanted`. Kernels load all corners before they use any, so that the loads overlap.
  template <class L>
  JD_DEVICE typename L::Raw LoadCorner(const Gather& gather, int corner, int channel, bool wanted) const {
    using T = typename L::Element;
    if (!wanted) return {};
    return LoadPacked<T, L::kCount>(static_cast<const T*>(gather.x.data) + InImage(gather, corner, channel));
  }
};

}  // namespace jax_deform::cuda
