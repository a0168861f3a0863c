// The samples in the order of their cells.
//
// A crowded cell would keep one thread busy alone, so a tree of partial sums lies over the list. A node of height h
// covers an aligned run of 32^h samples. It is computed only if they share a cell, and it holds a sum for each corner.
// Any cell is then covered by at most 62 nodes of each height.
//
// Here corners are numbered by parity: along each axis, a corner's bit says whether its pixel is odd, and not whether
// it is the high one. A pixel then has the same number in every cell that touches it.
#pragma once

#include "cuda/lanes.h"
#include "cuda/launch.h"

namespace jax_deform::cuda {

constexpr int kFanOutBits = 5, kFanOut = 1 << kFanOutBits;
constexpr int kMaxHeight = 30 / kFanOutBits;  // Samples are numbered in 31 bits.

// Of one sample, with the mask. The alignment makes them one load in 2-D.
template <class Real, int kRank>
struct alignas(sizeof(Real) << kRank) CornerWeights {
  Real of[1 << kRank];
};

// Its pointers are into the workspace. `Real` is the type of sums.
struct SortedList {
  uint32_t count, group_width;
  uint32_t first_node[kMaxHeight + 2];  // by height
  uint32_t* cell_starts;                // for each cell and the one past them
  uint32_t* rows;                       // for each sample, that of its cotangent
  void* weights;                        // CornerWeights for each sample
  void* nodes;                          // Real (nodes, corners, group width)
  uint32_t* finished_children;          // for each node

  JD_HOST_DEVICE uint32_t node_count() const { return first_node[kMaxHeight + 1]; }

  // The node of this height over the sample `at`.
  JD_DEVICE uint32_t NodeOver(uint32_t at, int height) const {
    return first_node[height] + (at >> height * kFanOutBits);
  }

  template <class Real, int kRank>
  JD_DEVICE CornerWeights<Real, kRank>* WeightsOf(uint32_t at) const {
    return static_cast<CornerWeights<Real, kRank>*>(weights) + at;
  }

  template <class Real, int kRank>
  JD_DEVICE Real* SumsOf(uint32_t node, int corner) const {
    return static_cast<Real*>(nodes) + ((uint64_t{node} << kRank) + corner) * group_width;
  }
};

// The height of the tallest node that starts at the sample `at` and stays within its cell, or 0 if there is none.
JD_DEVICE int TallestNode(uint32_t at, uint32_t cell_end) {
  int height = 0;
  for (uint32_t index = at, room = cell_end - at; index % kFanOut == 0 && room >= kFanOut; ++height) {
    index /= kFanOut, room /= kFanOut;
  }
  return height;
}

}  // namespace jax_deform::cuda
