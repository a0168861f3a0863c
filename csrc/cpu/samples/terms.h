// What shapes alone say about the number of terms that are added to each element of dx.
#pragma once

#include "cpu/runtime/crowds.h"
#include "cpu/runtime/long_sum.h"

namespace jax_deform::cpu {

// How many terms one output pixel gives each pixel of dx, on average.
inline double TermsPerRow(const Problem& p) {
  return 1.0 * p.geometry.corners() * p.geometry.taps / p.geometry.input_pixels;
}

// The most terms that one output pixel can give one pixel of dx. The engine merges the corners that fall on one pixel,
// so each sample gives at most one.
inline int64_t MostTermsPerRow(const Problem& p) { return p.geometry.taps; }

inline int64_t MeanTerms(const Problem& p) {
  return p.dx ? static_cast<int64_t>(std::min(p.sizes.pixels / p.dx.examples * TermsPerRow(p), 1e18)) : 0;
}

inline bool HasLongSums(const Problem& p) { return MeanTerms(p) > kShortSum; }

// A series is the images whose samples may meet in one pixel of dx: a single image, or all of them if they share dx.
inline int64_t SeriesImages(const Problem& p) { return p.dx.examples == p.images ? 1 : p.images; }

inline bool MayHaveCrowds(const Problem& p) {
  return p.dx && !p.sizes.float64 &&
         1.0 * SeriesImages(p) * p.geometry.output_pixels * MostTermsPerRow(p) > kCrowdTerms;
}

// In a small image with long sums, such as a look-up table, every pixel may be a crowd. Flushing the whole image after
// every kCrowdTerms samples is then cheaper than summing its pixels again.
inline bool FlushesAgainstCrowds(const Problem& p) {
  const int64_t size = SeriesImages(p) == 1 ? p.dx.example_size : p.dx.size();
  return MayHaveCrowds(p) && HasLongSums(p) && MostTermsPerRow(p) <= kCrowdTerms && size <= kMostTotals &&
         size / p.channels <= 4 * kCrowdTerms;
}

}  // namespace jax_deform::cpu
