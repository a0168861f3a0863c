// What shapes alone say of how many terms the samples give each element of dx.
#pragma once

#include "cpu/runtime/crowds.h"
#include "cpu/runtime/long_sum.h"
#include "cpu/samples/locator.h"

namespace jax_deform::cpu {

// How many terms one output pixel gives each pixel of dx, on average.
inline double TermsPerRow(const Problem& p) {
  return (1 << p.sizes.rank) * 1.0 * ChannelsOf(p).taps / p.geometry.input_pixels;
}

// The most terms that one output pixel can give one pixel of dx. At an edge, all corners of a cubic sample may
// coincide.
inline int64_t MostTermsPerRow(const Problem& p) {
  return int64_t{p.geometry.taps} << (p.geometry.cubic ? 2 * p.sizes.rank : 0);
}

inline int64_t MeanTerms(const Problem& p) {
  return p.dx ? static_cast<int64_t>(std::min(p.sizes.pixels / p.dx.examples * TermsPerRow(p), 1e18)) : 0;
}

inline bool HasLongSums(const Problem& p) { return MeanTerms(p) > kShortSum; }

// A series is the images whose samples may meet in one pixel: one image, or all of them if they share dx.
inline int64_t SeriesImages(const Problem& p) { return p.dx.examples == p.images ? 1 : p.images; }

inline bool MayHaveCrowds(const Problem& p) {
  return p.dx && !p.sizes.float64 &&
         1.0 * SeriesImages(p) * p.geometry.output_pixels * MostTermsPerRow(p) > kCrowdTerms;
}

// A small image with long sums, such as a look-up table, may be all crowds. It is cheaper to bank all of it after every
// kCrowdTerms samples than to sum its pixels again.
inline bool BanksAgainstCrowds(const Problem& p) {
  const int64_t size = SeriesImages(p) == 1 ? p.dx.example_size : p.dx.size();
  return MayHaveCrowds(p) && HasLongSums(p) && MostTermsPerRow(p) <= kCrowdTerms && size <= kMostTotals &&
         size / p.channels <= 4 * kCrowdTerms;
}

}  // namespace jax_deform::cpu
