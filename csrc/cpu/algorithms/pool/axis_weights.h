// The pixels that a bin's samples read along one axis, and the weight that each gets from all of them.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/algorithms/pool/loops.h"
#include "cpu/pooling.h"
#include "cpu/runtime/arena.h"

namespace jax_deform::cpu {

// A bin's samples along one axis, as jax_deform/_core/regions.py defines them.
struct Steps {
  double start, size, steps_in_box, first, count;

  bool IsFinite() const { return (start - start) + (size - size) + (first - first) + (count - count) == 0; }
  // Dividing last makes a position exact whenever a double can hold it.
  double At(double u) const { return start + (first + u) * size / steps_in_box; }
  // Whether all samples lie outside [low, high].
  bool Misses(double low, double high) const {
    const double a = first * size, b = (first + count - 1) * size;
    return std::max(a, b) < (low - start) * steps_in_box || std::min(a, b) > (high - start) * steps_in_box;
  }
  // The same samples in the opposite order.
  Steps Reversed() const { return {start, -size, steps_in_box, -(first + count - 1), count}; }
};

template <class T>
class AxisWeights {
 public:
  AxisWeights(const Pooling& pooling, int axis, Arena& arena)
      : last_(pooling.shape[axis] - 1),
        most_samples_(pooling.samples[axis]),
        capacity_(static_cast<int>(std::min<int64_t>(2 * int64_t{most_samples_}, last_ + 2))),
        margin_(pooling.margin),
        mean_of_kept_(pooling.mean_of_kept),
        differentiated_(pooling.differentiated[axis]),
        in_size_(pooling.in_size[axis]),
        index_(arena.Take<int>(capacity_)),
        weight_(arena.Take<T>(capacity_)),
        slope_(arena.Take<T>(capacity_)) {}

  // Lists the pixels and their weights, and returns the number that the bin's mean divides by. `steps` must be finite.
  // slopes() is valid only after a call `with_slopes`.
  double Find(const Steps& steps, bool with_slopes) {
    return with_slopes || differentiated_ ? Visit<true>(steps) : Visit<false>(steps);
  }

  AxisPixels<T> values() const { return {index_, differentiated_ ? slope_ : weight_, count_}; }
  AxisPixels<T> slopes() const { return {index_, slope_, differentiated_ ? 0 : count_}; }

 private:
  // The sums for the last two pixels that have been listed. Thousands of samples may add to one pixel, so the sums are
  // in double.
  struct Pair {
    double low = 0, high = 0;

    // Adds a sample's terms, where the sample reads `fresh` pixels, 0 to 2, that the last sample did not. Factors of 0
    // and 1 stand in for branches.
    void Add(int fresh, double to_low, double to_high) {
      static constexpr double kStays[] = {1, 0, 0}, kShifts[] = {0, 1, 0};
      low = low * kStays[fresh] + high * kShifts[fresh] + to_low, high = high * kStays[fresh] + to_high;
    }
    void Store(T* to) const { to[0] = static_cast<T>(low), to[1] = static_cast<T>(high); }
  };

  template <bool kSlopes>
  __attribute__((always_inline)) double Visit(Steps steps) {
    const double share_per_step = in_size_ ? (steps.size < 0 ? -1 : 1) / steps.steps_in_box : 0;
    if (steps.size < 0) steps = steps.Reversed();
    // If the box is far larger than the image, only the samples near the image are visited.
    const double skipped = steps.count <= most_samples_ ? 0 : SamplesBeforeMargin(steps);
    const int samples =
        steps.count - skipped > 0 ? static_cast<int>(std::min<double>(steps.count - skipped, most_samples_)) : 0;
    const int last = last_;  // A copy, which the stores cannot change.
    const double lowest = -margin_, highest = last + margin_;
    int kept = 0, previous = -2, count = 0;
    Pair weights, slopes;
    for (int u = 0; u < samples; ++u) {
      const double position = steps.At(skipped + u);
      if (!(position >= lowest && position <= highest)) continue;
      const double clamped = std::clamp<double>(position, 0, last);
      // Samples ascend, so this one shares two, one or none of the last pixels listed.
      const int low = static_cast<int>(clamped), fresh = std::min(low - previous, 2);
      const double fraction = clamped - low;
      count += fresh, previous = low, ++kept;
      index_[count - 2] = low, index_[count - 1] = std::min(low + 1, last);
      weights.Add(fresh, 1 - fraction, fraction), weights.Store(weight_ + count - 2);
      if constexpr (kSlopes) {
        const double motion = in_size_ ? (steps.first + skipped + u) * share_per_step : 1;
        const double slope = position >= 0 && position < last ? motion : 0;
        slopes.Add(fresh, -slope, slope), slopes.Store(slope_ + count - 2);
      }
    }
    count_ = count;
    return std::max<double>(mean_of_kept_ ? kept : steps.count, 1);
  }

  double SamplesBeforeMargin(const Steps& steps) const {
    return std::max(std::floor((-margin_ - steps.start) * steps.steps_in_box / steps.size - steps.first), 0.0);
  }

  int last_, most_samples_, capacity_;
  double margin_;
  bool mean_of_kept_, differentiated_, in_size_;
  int* index_;
  T *weight_, *slope_;
  int count_ = 0;
};

}  // namespace jax_deform::cpu
