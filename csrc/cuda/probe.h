// All that a lane needs of a sample. One thread works it out, and its team reads it from shared memory.
#pragma once

#include "cuda/lanes.h"
#include "cuda/layout.h"
#include "cuda/sample.h"

namespace jax_deform::cuda {

template <class L, int kRank>
struct Corners {
  typename L::Raw raw[1 << kRank];
};

template <class Real, int kRank>
struct alignas(16) Probe {
  static constexpr int kCorners = 1 << kRank;

  int pixels[kCorners];    // or kOutside
  Real weights[kCorners];  // with the mask
  Real fraction[kRank], mask;
  uint16_t weightless;  // A bit for each corner that takes no part in a value, so that an inf or NaN does not cross it.
  uint16_t crowded;     // A bit for each corner whose share of the cotangent goes to a crowd's sums, and not to dx.

  static JD_DEVICE Probe Of(const Windows& windows, const Window<kRank>& window, uint32_t tap, int part) {
    const auto sample = Sample<Real, kRank>::Of(windows, window, tap, part);
    Probe probe;
    probe.mask = sample.mask;
    probe.weightless = probe.crowded = 0;
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) probe.fraction[axis] = sample.spans[axis].fraction;
    JD_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      probe.pixels[corner] = sample.Pixel(windows.geometry, corner);
      probe.weights[corner] = sample.MaskedWeight(corner);
      probe.weightless |= (sample.Weight(corner) == 0) << corner;
    }
    return probe;
  }

  JD_DEVICE bool Weighs(int corner) const { return !(weightless >> corner & 1); }

  JD_DEVICE bool IsCrowded(int corner) const { return crowded >> corner & 1; }

  // Whether the corner's pixel gets a part of the sample's cotangent.
  JD_DEVICE bool TakesShare(int corner) const { return pixels[corner] != kOutside && Weighs(corner); }

  // `channels` points into the image's first pixel. All corners are loaded before any is used, so the loads overlap.
  // Those outside the image, and those that have a bit in `skipped`, are zeros.
  template <class L>
  JD_DEVICE Corners<L, kRank> Load(const ImageLayout& image, const typename L::Element* channels,
                                   int skipped = 0) const {
    Corners<L, kRank> corners{};
    JD_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) {
      const auto* const lane = image.AtPixel(channels, pixels[corner]);
      if (pixels[corner] != kOutside && !(skipped >> corner & 1)) corners.raw[corner] = L::Raw::LoadReadOnly(lane);
    }
    return corners;
  }

  // Corners outside the image still multiply their weight, which is how a non-finite offset becomes NaN.
  template <class L>
  JD_DEVICE void AddValue(const ImageLayout& image, const typename L::Element* channels, L& sum) const {
    const Corners<L, kRank> corners = Load<L>(image, channels, weightless);
    JD_UNROLL
    for (int corner = 0; corner < kCorners; ++corner) sum.Add(weights[corner], L::From(corners.raw[corner]));
  }
};

}  // namespace jax_deform::cuda
