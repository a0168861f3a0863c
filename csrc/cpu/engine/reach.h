// Threads share out the image's gradient in bands, which are ranges of its elements. Only a band's owner adds to that
// band, so threads need neither atomics nor copies. The owner finds its samples from the reach of each run of them.
#pragma once

#include "cpu/engine/sampler.h"

namespace jax_deform::cpu {

// The corner indices that some blocks of samples touch.
struct Reach {
  int64_t first = INT64_MAX, end = 0;

  // `start` is added to the block's indices, so that one reach can cover several images.
  void Add(Band block, int64_t start = 0) {
    first = std::min(first, start + block.first), end = std::max(end, start + block.end);
  }
  bool Meets(int64_t band_first, int64_t band_end) const { return first < band_end && end > band_first; }
  bool LiesIn(int64_t band_first, int64_t band_end) const { return first >= band_first && end <= band_end; }
};

// A corner index of one sample, which `seed` picks at random. Bands are cut at the quantiles of such indices, so that
// all the bands get about as many samples.
template <class T>
int RandomCorner(const Footprints<T>& f, uint64_t seed) {
  const uint64_t s = ((seed + 1) * 0x9e3779b97f4a7c15 >> 32) * f.count >> 32;
  return f.rows[seed % f.row_count].element[s];
}

}  // namespace jax_deform::cpu
