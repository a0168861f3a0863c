// Holds the sums of dx while the slabs add to them, and divides those sums into bands for the threads.
#pragma once

#include <vector>

#include "cpu/engine/reach.h"
#include "cpu/samples/terms.h"

namespace jax_deform::cpu {

// The images are taken a few at a time, between Begin and End. A half-precision gradient is summed in the workspace,
// and any other in dx itself.
template <class T>
class ImageGradient {
 public:
  // `scale` is the sampler's.
  ImageGradient(const Problem& problem, const Routines<T>& routines, Index scale, Arena& arena)
      : p_(problem),
        routines_(routines),
        image_indices_(p_.dx.example_size / scale),
        shared_(p_.dx.examples != p_.images),
        capacity_(ImagesAtOnce()),
        size_(shared_ ? p_.dx.size() : capacity_ * p_.dx.example_size),
        widened_(arena.Take<T>(p_.dx.dtype == kDtypeOf<T> ? 0 : size_)),
        totals_(size_, MeanTerms(p_), arena) {}

  // The most images between Begin and End.
  int64_t capacity() const { return capacity_; }

  // The most output pixels between two calls of Flush.
  int64_t most_rows() const {
    if (!totals_) return INT64_MAX;
    const int64_t worth_a_flush = std::max<int64_t>(size_ / p_.sizes.column_size(), kShortSum);
    const int64_t rows = std::max(static_cast<int64_t>(kShortSum / TermsPerRow(p_)), worth_a_flush);
    return FlushesAgainstCrowds(p_) ? std::min(rows, kCrowdTerms / MostTermsPerRow(p_)) : rows;
  }

  // What to add to an image's corner indices, so that one numbering covers all of dx.
  int64_t FirstIndex(int64_t image) const { return p_.dx.Example(image) * image_indices_; }

  // The part of one image that lies in the indices [first, end) of that numbering.
  Band BandOf(int64_t image, int64_t first, int64_t end) const {
    const auto own = [&](int64_t index) {
      return static_cast<int>(std::clamp<int64_t>(index - FirstIndex(image), 0, image_indices_));
    };
    return {own(first), own(end)};
  }

  T* SumsOf(int64_t image) const { return sums_ + p_.dx.Start(image) - start_; }

  // If images share dx, its sums stay open from the first image to the last.
  void Begin(int64_t first_image, int64_t images, Team& team) {
    if (shared_ && first_image > 0) return;
    start_ = p_.dx.Start(first_image), open_ = shared_ ? size_ : images * p_.dx.example_size;
    sums_ = widened_ ? widened_ : static_cast<T*>(p_.dx.At(start_));
    Clear(team, sums_, open_ * sizeof(T));
    totals_.Begin(sums_, team);
  }

  void Flush(int64_t rows, Team& team) { totals_.Flush(static_cast<double>(rows) / most_rows(), 0, open_, team); }

  void End(int64_t end_image, Team& team) const {
    if (shared_ && end_image < p_.images) return;
    totals_.End(open_, team);
    ForEachChunk(team, widened_ ? open_ : 0, sizeof(T), [&](int64_t begin, int64_t end) {
      routines_.conversions.write(widened_ + begin, end - begin, p_.dx.dtype, p_.dx.At(start_ + begin));
    });
  }

 private:
  int64_t ImagesAtOnce() const {
    constexpr int64_t kCachedBytes = 2 << 20;
    if (shared_) return p_.images;
    // With long sums, an image's rounding depends on where the flushes fall, and so on the images that come before it.
    const bool alone = FlushesAgainstCrowds(p_) || (HasLongSums(p_) && p_.options.ignores_batch);
    const bool consecutive = p_.dx.term_count <= 1;
    const int64_t cached = kCachedBytes / (p_.dx.example_size * sizeof(T));
    return alone || !consecutive ? 1 : std::clamp<int64_t>(cached, 1, p_.images);
  }

  const Problem& p_;
  const Routines<T> routines_;
  const int64_t image_indices_;
  const bool shared_;  // This is also true if dx is not wanted.
  const int64_t capacity_, size_;
  T* const widened_;
  LongSum<T> totals_;
  T* sums_ = nullptr;
  int64_t start_ = 0, open_ = 0;  // the range of dx's elements that `sums_` stands for
};

}  // namespace jax_deform::cpu
