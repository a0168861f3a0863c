// Windows move down an image row by row, and their samples scatter around them. So the samples meet each new row of the
// image in an order that the hardware's prefetchers cannot follow, and each first read waits for memory. The frontier
// is the part of the image that lies a few rows ahead of a block's windows. Prefetching the frontier avoids those
// waits.
#pragma once

#include "cpu/runtime/rows.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/blocks.h"

namespace jax_deform::cpu {

class Frontier {
 public:
  // `pixel_bytes` is what a thread keeps in its cache for each pixel.
  Frontier(const Geometry& g, int64_t pixel_bytes) : ratio_(1.0 * g.input_pixels / std::max(g.output_pixels, 1)) {
    constexpr int64_t kMostRows = 8, kLeastRows = 3, kCachedBytes = 640 << 10;
    const bool sweeps = g.rank == 2 && g.level_count == 1 && g.strides[0] > 0 && g.taps > std::max(ratio_, 1.0);
    const int64_t row = sweeps ? g.levels[0].shape[1] : 1,
                  rows = std::min(kCachedBytes / (row * pixel_bytes), kMostRows);
    lead_ = sweeps && rows >= kLeastRows ? rows * row : 0;
  }

  // Prefetches `width` elements of each pixel, from an image whose pixels are `stride` elements apart.
  template <bool kWrite>
  void Fetch(const Span& block, const void* image, Dtype dtype, Index width, Index stride) const {
    if (!lead_) return;
    const auto pixel = [&](int output) { return static_cast<int64_t>(output * ratio_); };
    const int64_t first = pixel(block.first), count = pixel(block.first + block.count) - first;
    FetchRowsAhead<kWrite>(image, dtype, (first + lead_) * stride, static_cast<int>(count), width, stride);
  }

 private:
  double ratio_;  // the image's pixels for each output pixel
  int64_t lead_;  // in pixels. It is 0 where samples do not sweep the image, or where the rows would not stay in cache.
};

}  // namespace jax_deform::cpu
