// Keeps dx accurate where offsets aim very many samples at one pixel.
//
// Atomics add a pixel's terms one by one, and n float32 additions may lose n / 2^24 of the terms' total magnitude. A
// crowd is one offset group of one pixel with so many terms that this could reach 0.1%. Before the visit, a poll of a
// fixed subset of the samples finds the crowds. The visit adds their terms to float64 sums, which then join dx.
#pragma once

#include "cuda/key_set.h"
#include "cuda/layout.h"
#include "cuda/passes.h"

namespace jax_deform::cuda {

// Its pointers are into the workspace. They are null if the shapes leave no room for a crowd.
struct Crowds {
  uint32_t* count;
  KeySet keys;   // A crowd's key is its first element in dx.
  double* sums;  // (slots, group width)

  // `group_start` is the element at which the offset group starts in its image's first pixel.
  static JD_DEVICE uint64_t Key(const ImageLayout& image, uint64_t group_start, int pixel) {
    return group_start + uint64_t{image.channels} * static_cast<uint32_t>(pixel);
  }

  JD_DEVICE bool Any() const { return count && *count > 0; }

  // Null if the pixel is not crowded.
  JD_DEVICE double* SumsOf(const ImageLayout& image, uint64_t group_start, int pixel) const {
    const uint64_t slot = keys.Find(Key(image, group_start, pixel));
    return slot == KeySet::kNoSlot ? nullptr : sums + slot * image.group_width;
  }
};

WorkspaceSize CrowdsWorkspace(const Gather& gather);
int64_t CrowdsLaunches(const Gather& gather);

// The first goes before the visit, and the second after it.
Crowds QueueFindCrowds(Stream stream, const Gather& gather, Workspace workspace);
void QueueAddCrowds(Stream stream, const Gather& gather, const Crowds& crowds);

}  // namespace jax_deform::cuda
