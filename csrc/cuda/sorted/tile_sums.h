// Adds a run of the sorted list to one lane of a tile's pixels.
#pragma once

#include "cuda/layout.h"
#include "cuda/sorted/list.h"
#include "cuda/sorted/tile.h"

namespace jax_deform::cuda {

// The samples of the cells before, inside and after a tile along the last axis, which are adjacent in the list.
struct Run {
  uint32_t start, inside, after, end;
  int pixels;  // a bit for each pixel that the cells reach along the other axes

  JD_DEVICE bool Reaches(uint32_t at, int pixel) const {
    return (pixels >> pixel & 1) && (pixel % 2 ? at >= inside : at < after);
  }

  JD_DEVICE uint32_t EndOfCell(uint32_t at) const { return at < inside ? inside : at < after ? after : end; }
};

template <class L, int kRank>
struct TileSums {
  using Real = typename L::Real;
  static constexpr int kPixels = 1 << kRank;

  const SortedList& list;
  const ColumnsLayout& layout;
  const typename L::Element* cotangent;  // the lane in the first row
  uint32_t channel;                      // from the start of the group
  L sums[kPixels];

  JD_DEVICE void Add(const Run& run) {
    constexpr uint32_t kShortRun = 2 * kFanOut;  // Stopping to look for nodes would cost more than it could save.
    JD_NO_UNROLL
    for (uint32_t at = run.start, next; at < run.end; at = next) {
      const bool is_short = run.end - at < kShortRun;
      if (const int height = is_short ? 0 : TallestNode(at, run.EndOfCell(at))) {
        next = at + (1u << height * kFanOutBits);
        AddNode(run, at, height);
      } else {
        next = is_short ? run.end : (at | (kFanOut - 1)) + 1;
        AddSamples(run, at, next);
      }
    }
  }

  // Moves the sums of the pixels that are odd along `axis` to their even neighbours.
  JD_DEVICE void FoldOddPixels(int axis) {
    JD_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      if (IsHigh<kRank>(pixel, axis)) sums[pixel - (kPixels / 2 >> axis)].Add(1, sums[pixel]);
    }
  }

 private:
  JD_DEVICE void AddSamples(const Run& run, uint32_t at, uint32_t end) {
    constexpr int kInFlight = kRank < 3 ? 4 : 2;
    JD_NO_UNROLL
    for (; at + kInFlight <= end; at += kInFlight) AddTogether<kInFlight>(run, at);
    JD_NO_UNROLL
    for (; at < end; ++at) AddTogether<1>(run, at);
  }

  // All the cotangents are loaded before any is used, so the loads overlap. A weight of zero keeps even an inf out.
  template <int kCount>
  JD_DEVICE void AddTogether(const Run& run, uint32_t at) {
    const uint32_t* const rows = list.rows + at;
    typename L::Raw loaded[kCount];
    JD_UNROLL
    for (int i = 0; i < kCount; ++i) loaded[i] = L::Raw::LoadReadOnly(layout.AtRow(cotangent, rows[i]));
    JD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const CornerWeights<Real, kRank> weights = list.WeightsOf<Real, kRank>(at)[i];
      const L lane = L::From(loaded[i]);
      JD_UNROLL
      for (int pixel = 0; pixel < kPixels; ++pixel) {
        if (run.Reaches(at + i, pixel) & (weights.of[pixel] != 0)) sums[pixel].Add(weights.of[pixel], lane);
      }
    }
  }

  JD_DEVICE void AddNode(const Run& run, uint32_t at, int height) {
    const uint32_t node = list.NodeOver(at, height);
    JD_UNROLL
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      if (run.Reaches(at, pixel)) sums[pixel].Add(1, L::Load(list.SumsOf<Real, kRank>(node, pixel) + channel));
    }
  }
};

}  // namespace jax_deform::cuda
