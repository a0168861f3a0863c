// Chooses the samples that are polled for crowds, and lists their corners. runtime/crowds.h explains crowds and polls.
#pragma once

#include "common/coordinates.h"
#include "cpu/samples/blocks.h"
#include "cpu/samples/terms.h"
#include "cpu/simd/routines.h"

namespace jax_deform::cpu {

// A key numbers one group of one pixel of dx, in the order of memory. This is the first key of an image.
inline int64_t FirstKey(const Problem& p, int64_t image) {
  return p.dx.Example(image) * p.geometry.input_pixels * p.groups;
}

// Polls are numbered through the whole batch, one series of images after another.
class Polls {
 public:
  Polls(const Problem& problem, const InstructionSet& instructions)
      : p_(problem),
        g_(p_.geometry),
        routines_{instructions},
        series_samples_(SeriesImages(p_) * g_.output_pixels * g_.taps) {}

  int64_t per_series() const { return CeilDiv<int64_t>(series_samples_, kPollSpacing) * p_.groups; }

  // Calls count(key) for the corners of the polls [begin, end). Each poll misses the cache, so several are fetched at
  // once.
  template <class Count>
  void Run(int64_t begin, int64_t end, const Count& count) const {
    constexpr int kAtOnce = 16;
    for (Sample samples[kAtOnce]; begin < end; begin += kAtOnce) {
      const int polls = static_cast<int>(std::min<int64_t>(kAtOnce, end - begin));
      for (int i = 0; i < polls; ++i) samples[i] = SampleOf(begin + i), __builtin_prefetch(samples[i].offset);
      for (int i = 0; i < polls; ++i) {
        if (samples[i].exists) CountCorners(samples[i], count);
      }
    }
  }

 private:
  struct Sample {
    bool exists;  // false past the end of the series
    int64_t image;
    int group, tap, pixel[kMaxRank];
    const void* offset;  // null in a plain convolution
  };

  Sample SampleOf(int64_t poll) const {
    const int64_t own = poll % per_series();
    const int group = static_cast<int>(own % p_.groups);
    const int64_t number = PolledSample(own / p_.groups, group), pixel = number / g_.taps;
    if (number >= series_samples_) return {};
    const int64_t image = poll / per_series() * SeriesImages(p_) + pixel / g_.output_pixels;
    Sample sample{true, image, group, static_cast<int>(number % g_.taps), {}, nullptr};
    Unravel(g_.rank, static_cast<int>(pixel % g_.output_pixels), g_.output_shape, sample.pixel);
    if (p_.plain()) return sample;
    int64_t element = p_.offset.Start(image) + (int64_t{group} * g_.taps + sample.tap) * g_.rank;
    for (int axis = 0; axis < g_.rank; ++axis) element += sample.pixel[axis] * p_.offset.pixel_strides[axis];
    sample.offset = p_.offset.At(element);
    return sample;
  }

  template <class Count>
  void CountCorners(const Sample& sample, const Count& count) const {
    double offset[kMaxRank] = {};
    int tap[kMaxRank], along[kMaxRank][kMaxSupport], counts[kMaxRank] = {}, corners = 1;
    if (sample.offset) routines_.conversions.read(p_.offset.dtype, sample.offset, g_.rank, offset);
    Unravel(g_.rank, sample.tap, g_.kernel_shape, tap);
    const Level& level = g_.LevelOf(sample.tap);
    for (int axis = 0; axis < g_.rank; corners *= counts[axis++]) {
      const int base = g_.WindowStart(axis, sample.pixel[axis]) + g_.TapStep(axis, tap[axis]);
      const int first = base + g_.filters[axis].RoundsUp(base, offset[axis]) - (g_.support() - 1) / 2;
      // Like the engine, this counts a pixel that several corners fall on only once.
      for (int i = 0; i < g_.support(); ++i) {
        const int pixel = Locate(g_.boundary[axis], first + i, offset[axis], level.shape[axis]).low;
        if (pixel != kOutside && !std::count(along[axis], along[axis] + counts[axis], pixel))
          along[axis][counts[axis]++] = pixel;
      }
    }
    const int64_t first_key = FirstKey(p_, sample.image) + sample.group;
    for (int corner = 0; corner < corners; ++corner) {
      int digits[kMaxRank];
      Unravel(g_.rank, corner, counts, digits);
      int64_t pixel = 0;
      for (int axis = 0; axis < g_.rank; ++axis) pixel = pixel * level.shape[axis] + along[axis][digits[axis]];
      count(first_key + (level.first_pixel + pixel) * p_.groups);
    }
  }

  const Problem& p_;
  const Geometry& g_;
  const Routines<double> routines_;
  const int64_t series_samples_;
};

}  // namespace jax_deform::cpu
