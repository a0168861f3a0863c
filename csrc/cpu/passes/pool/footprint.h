// The pixels that a bin's samples read along one axis, and the weight that each gets from all of them.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/passes/pool/loops.h"
#include "cpu/passes/pool/pool.h"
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
class Footprint {
 public:
  Footprint(const Pooling& pooling, int axis, Arena& arena)
      : last_(pooling.shape[axis] - 1),
        most_samples_(pooling.samples[axis]),
        capacity_(static_cast<int>(std::min<int64_t>(2 * int64_t{most_samples_}, last_ + 2))),
        margin_(pooling.margin),
        mean_of_kept_(pooling.mean_of_kept),
        differentiated_(pooling.slopes >> axis & 1),
        in_size_(pooling.in_size[axis]),
        index_(arena.Take<int>(capacity_)),
        weight_(arena.Take<T>(capacity_)),
        slope_(arena.Take<T>(capacity_)) {}

  // `steps` must be finite. Returns what the mean divides by. `slopes()` is valid only after `with_slopes`.
  double Find(const Steps& steps, bool with_slopes) {
    return with_slopes || differentiated_ ? Visit<true>(steps) : Visit<false>(steps);
  }

  Line<T> values() const { return {index_, differentiated_ ? slope_ : weight_, count_}; }
  Line<T> slopes() const { return {index_, slope_, differentiated_ ? 0 : count_}; }

 private:
  struct Sums {
    double weight = 0, slope = 0;
  };

  template <bool kSlopes>
  double Visit(Steps steps) {
    const double share_per_step = in_size_ ? (steps.size < 0 ? -1 : 1) / steps.steps_in_box : 0;
    if (steps.size < 0) steps = steps.Reversed();
    // Of a box far larger than the image, visit only the samples near the image.
    const double skipped = steps.count <= most_samples_ ? 0 : SamplesBeforeMargin(steps);
    const int samples =
        steps.count - skipped > 0 ? static_cast<int>(std::min<double>(steps.count - skipped, most_samples_)) : 0;
    int kept = 0, previous = -2, count = 0;
    // Thousands of samples may add to one pixel, so they add in double. The last four entries are kept, in a ring.
    Sums ring[4] = {};
    for (int u = 0; u < samples; ++u) {
      const double position = steps.At(skipped + u);
      if (!(position >= -margin_ && position <= last_ + margin_)) continue;
      const double clamped = std::clamp<double>(position, 0, last_);
      const int low = static_cast<int>(clamped);
      const double fraction = clamped - low, motion = in_size_ ? (steps.first + skipped + u) * share_per_step : 1;
      const double slope = position >= 0 && position < last_ ? motion : 0;
      // Samples ascend, so this one shares two, one or none of the last pixels listed.
      ring[count & 3] = ring[(count + 1) & 3] = {};
      count += std::min(low - previous, 2);
      Add<kSlopes>(count - 2, low, ring[(count - 2) & 3], 1 - fraction, -slope);
      Add<kSlopes>(count - 1, std::min(low + 1, last_), ring[(count - 1) & 3], fraction, slope);
      previous = low, ++kept;
    }
    count_ = count;
    return std::max<double>(mean_of_kept_ ? kept : steps.count, 1);
  }

  template <bool kSlopes>
  void Add(int entry, int pixel, Sums& sums, double weight, double slope) {
    index_[entry] = pixel;
    weight_[entry] = static_cast<T>(sums.weight += weight);
    if constexpr (kSlopes) slope_[entry] = static_cast<T>(sums.slope += slope);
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
