// Finds the corners of each block's samples: the 2^n pixels that a sample interpolates between, and their weights.
#pragma once

#include <algorithm>

#include "common/coordinates.h"
#include "cpu/problem.h"
#include "cpu/runtime/arena.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/blocks.h"
#include "cpu/simd/routines.h"

namespace jax_deform::cpu {

// The loops see each part of a cubic sample as a tap of its own.
inline Channels ChannelsOf(const Sampling& sampling) {
  return {sampling.channels, sampling.groups, sampling.geometry.taps * PartsPerSample(sampling.geometry)};
}

template <class T>
class Locator {
 public:
  Locator(const Sampling& sampling, const Routines<T>& routines, Arena& arena)
      : s_(sampling),
        g_(sampling.geometry),
        routines_(routines),
        channels_(ChannelsOf(sampling)),
        block_pixels_(std::max(1, kBlockPoints / channels_.points())),
        blocks_(g_, block_pixels_),
        stride_(PaddedRow<int>(block_pixels_ * channels_.points())),
        pattern_stride_(PaddedRow<int>(Index{blocks_.pattern_pixels()} * channels_.points() + kSampleAlignment)),
        step_(arena.Take<int>(g_.rank * pattern_stride_)),
        size_(arena.Take<int>(g_.rank * pattern_stride_)),
        first_pixel_(arena.Take<int>(pattern_stride_)),
        zeros_(arena.Take<T>(sampling.channels)),
        ones_(arena.Take<T>(stride_)) {}

  // The most points in a block, padding included.
  Index capacity() const { return stride_; }
  int block_pixels() const { return block_pixels_; }
  Channels channels() const { return channels_; }
  const Blocks& blocks() const { return blocks_; }

  // One worker's scratch.
  Points<T> TakePoints(Arena& arena, bool derivatives) const {
    const Index axes = g_.rank * stride_, corners = stride_ << g_.rank;
    return {g_.rank,
            g_.cubic,
            g_.derivatives,
            0,
            {},
            arena.Take<T>(axes),
            s_.mask ? arena.Take<T>(stride_) : ones_,
            arena.Take<int>(axes),
            arena.Take<int>(axes),
            arena.Take<T>(axes),
            arena.Take<int>(derivatives ? corners : 0),
            arena.Take<uintptr_t>(corners),
            {arena.Take<int>(corners), arena.Take<T>(corners), stride_}};
  }

  // Must be called once, before ImageOf and Find.
  void Prepare() const {
    std::fill_n(zeros_, s_.channels, T{0});
    std::fill_n(ones_, stride_, T{1});
    const int parts = PartsPerSample(g_), per_pixel = channels_.points();
    for (int point = 0; point < channels_.taps; ++point) {
      int tap[kMaxRank];
      Unravel(g_.rank, point / parts, g_.kernel_shape, tap);
      const Level& level = g_.LevelOf(point / parts);
      for (Index s = point; s < pattern_stride_; s += channels_.taps) {
        int pixel[kMaxRank];
        blocks_.InPattern(static_cast<int>(s / per_pixel), pixel);
        first_pixel_[s] = level.first_pixel;
        for (int axis = 0; axis < g_.rank; ++axis) {
          const int shift = g_.cubic ? 2 * SideOf(point, axis, g_.rank) - 1 : 0;
          step_[axis * pattern_stride_ + s] = pixel[axis] * g_.strides[axis] + g_.TapStep(axis, tap[axis]) + shift;
          size_[axis * pattern_stride_ + s] = level.shape[axis];
        }
      }
    }
  }

  Image ImageOf(const Span& span) const { return {s_.x.At(s_.x.Start(span.image)), zeros_, s_.x.dtype}; }

  void Find(const Block& block, Points<T>& points) const {
    const Index phase = Index{block.phase} * channels_.points();
    points.count = block.count * channels_.points();
    points.pattern = {step_ + phase, size_ + phase, first_pixel_ + phase, pattern_stride_};
    const Index padded = RoundUp(points.count, kSampleAlignment);
    if (s_.offset) {
      Read(s_.offset, block, g_.rank, points.offset);
    } else {
      std::fill_n(points.offset, Index{points.count} * g_.rank, T{0});
    }
    if (s_.mask) Read(s_.mask, block, 1, points.mask);
    if (g_.cubic) routines_.sampling.split(points, static_cast<bool>(s_.mask));
    std::fill(points.offset + Index{points.count} * g_.rank, points.offset + padded * g_.rank, T{0});
    if (s_.mask) std::fill(points.mask + points.count, points.mask + padded, T{0});

    int window_start[kMaxRank];
    for (int axis = 0; axis < g_.rank; ++axis) window_start[axis] = g_.WindowStart(axis, block.origin[axis]);
    const bool rounded = SizeOf(s_.offset.dtype) > int{sizeof(T)};
    if (rounded || !routines_.sampling.locate(points, window_start, g_.boundary))
      LocateInDouble(block, window_start, points);
    routines_.sampling.weigh(points);
  }

 private:
  // A block's scratch, about 100 bytes a point, shares the L1 cache with the pixels being read.
  static constexpr int kBlockPoints = 160;

  void Read(const PerPixelOperand& operand, const Block& block, int per_sample, T* values) const {
    const Index width = Index{s_.samples_per_pixel()} * per_sample;
    blocks_.ForEachStretch(block, operand, width, [&](const Stretch& stretch) {
      const Index count = stretch.count * width, stored = stretch.stride == 0 ? width : count;
      T* to = values + stretch.first * width;
      routines_.sampling.read(operand.dtype, operand.At(stretch.start), stored, to);
      if (stretch.stride > 0) FetchAhead<false>(operand.At(stretch.start + count), count * SizeOf(operand.dtype));
      for (Index done = stored; done < count; done *= 2) std::copy_n(to, std::min(done, count - done), to + done);
    });
  }

  // For float64 offsets on narrower data, and for far offsets on a periodic axis.
  void LocateInDouble(const Block& block, const int* window_start, const Points<T>& points) const {
    const int rank = g_.rank, per_pixel = channels_.points(), parts = PartsPerSample(g_);
    const auto* wide = static_cast<const double*>(s_.offset.dtype == Dtype::kFloat64 ? s_.offset.data : nullptr);
    blocks_.ForEachStretch(block, s_.offset, Index{s_.samples_per_pixel()} * rank, [&](const Stretch& stretch) {
      for (int point = 0; point < stretch.count * per_pixel; ++point) {
        const Index s = stretch.first * per_pixel + point;
        const int64_t element = stretch.start + point / per_pixel * stretch.stride + point % per_pixel / parts * rank;
        for (int axis = 0; axis < rank; ++axis) {
          const Index i = axis * stride_ + s, j = axis * pattern_stride_ + s;
          const double offset = wide ? wide[element + axis] : points.offset[s * rank + axis];
          const int base = window_start[axis] + points.pattern.step[j];
          const auto found = Locate(g_.boundary[axis], base, offset, points.pattern.size[j]);
          points.low[i] = found.low, points.high[i] = found.high,
          points.fraction[i] = static_cast<T>(FractionOf(found, g_.cubic));
        }
      }
    });
  }

  const Sampling& s_;
  const Geometry& g_;
  const Routines<T> routines_;
  const Channels channels_;
  const int block_pixels_;
  const Blocks blocks_;
  const Index stride_, pattern_stride_;
  int *const step_, *const size_, *const first_pixel_;
  T *const zeros_, *const ones_;  // a pixel that is outside, and a mask that is absent
};

}  // namespace jax_deform::cpu
