// Chooses how `bands` divides a call among threads. backward.cc defines units and strips.
#pragma once

#include "cpu/engine/sampler.h"

namespace jax_deform::cpu::bands {

// The copies of a unit's x take at most kCachedCopyBytes, unless the unit is one group, which may take kMostCopyBytes.
constexpr int64_t kCachedCopyBytes = 1 << 20, kMostCopyBytes = 4 << 20;
constexpr int kMostPartChannels = 64;  // of a convolution, so that a tile of columns stays in the L2 cache
constexpr int64_t kMostSegmentElements = 1 << 20;

inline int64_t CopyBytes(const Problem& p) {
  return int64_t{p.geometry.input_pixels} * p.group_width() * SizeOf(Accumulation(p.y.dtype));
}

// Whether a group is small enough to copy, and is sampled at least `least_samples` times for each of its pixels.
inline bool RepaysCopy(const Problem& p, double least_samples) {
  const Geometry& g = p.geometry;
  return CopyBytes(p) <= kMostCopyBytes && HasSmallImages(p) &&
         1.0 * g.output_pixels * g.taps >= least_samples * g.input_pixels;
}

// A half-precision dx cannot hold its own sums.
inline bool NeedsCopies(const Problem& p) { return p.dx && p.dx.dtype != Accumulation(p.dx.dtype); }

// The share of the threads' time that is work, if `tasks` equal tasks are dealt out to them.
inline double Efficiency(int64_t tasks, int threads) { return 1.0 * tasks / RoundUp<int64_t>(tasks, threads); }

// The most elements that the segments of all the images take together, at any batch size that has several segments.
inline int64_t RoomForSegments(const Problem& p) {
  return std::min(kMaxThreads / p.groups * p.dkernel.size(), kMostSegmentElements);
}

// A unit's dkernel is summed in segments, which are equal shares of its strips. A task takes whole segments. Their
// number follows from the shapes alone, so that dkernel has the same bits at any thread count.
inline int64_t SegmentsForKernel(const Problem& p) {
  constexpr int64_t kLeastPixels = 512;
  const int64_t fitting = RoomForSegments(p) / (p.images * p.dkernel.size());
  return std::max<int64_t>(std::min(fitting, p.geometry.output_pixels / kLeastPixels), 1);
}

// The most groups of a part, up to `most`, that leave enough units to keep the threads busy without bands.
inline int GroupsWithoutBands(const Problem& p, int64_t most, int threads) {
  int groups = PartGroups(p, most);
  while (groups > 1 && Efficiency(p.images * (p.groups / groups), threads) < 0.9) groups = PartGroups(p, groups - 1);
  return groups;
}

// Whether parts of so many groups give every thread a band that is too thick to share many samples with the next.
inline bool HasThickBands(const Problem& p, int groups, int threads) {
  constexpr int64_t kThickRows = 64;
  const int64_t bands = std::min(p.geometry.output_shape[0] / kThickRows, p.dkernel ? SegmentsForKernel(p) : threads);
  return p.images * (p.groups / groups) * bands >= threads;
}

struct Division {
  bool copies;
  int part_groups;
};

// Wide parts use more of each cache line of the offsets and the cotangent. This choice changes no bit of any result.
inline Division Divide(const Problem& p, int threads) {
  const int widest = PartGroups(p, p.kernel ? kMostPartChannels / p.group_width() : p.groups);
  const int narrowed = GroupsWithoutBands(p, widest, threads);
  if (!NeedsCopies(p)) {
    // Thick bands cost less than large copies.
    const bool large = CopyBytes(p) > (p.kernel ? kCachedCopyBytes : kMostCopyBytes);
    if (large && HasThickBands(p, widest, threads)) return {false, widest};
    // Copies pay only if threads would share an image's pixels, or if the whole image would not stay in the cache.
    const bool owns_cached_image = narrowed == p.groups && CopyBytes(p) * p.groups <= kMostCopyBytes;
    if (p.groups == 1 || owns_cached_image || !RepaysCopy(p, 4)) return {false, narrowed};
  }
  return {true, GroupsWithoutBands(p, std::min<int64_t>(widest, kCachedCopyBytes / CopyBytes(p)), threads)};
}

}  // namespace jax_deform::cpu::bands
