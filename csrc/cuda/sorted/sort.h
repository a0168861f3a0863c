// A stable sort of samples by their cells, on CUB's radix sort.
#pragma once

#include "cuda/arena.h"
#include "cuda/stream.h"

namespace jax_deform::cuda {

struct SortArrays {
  uint32_t *cells, *samples;
};

// Only a device can tell CUB's own need, so these bound it, and `Sort` checks the bound.
constexpr int64_t kSortFixedBytes = 32 * 1024, kSortBytesPerItem = 2 * sizeof(uint32_t) + 1;

// Of cells up to `last_cell`. Overwrites `items`, and returns where the sorted ones will be.
SortArrays Sort(Stream stream, SortArrays items, int count, uint32_t last_cell, Arena& arena);

int64_t SortLaunches(int64_t count, int64_t last_cell);

}  // namespace jax_deform::cuda
