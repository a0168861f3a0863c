// A stable sort on the device, with no atomics. Its time does not depend on how the keys are distributed.
#pragma once

#include "cuda/arena.h"
#include "cuda/launch.h"

namespace jax_deform::cuda {

struct alignas(8) SortItem {
  int key, value;
};

class RadixSort {
 public:
  RadixSort(Arena& arena, int count);

  // Where the caller puts the items.
  SortItem* input() const { return items_; }

  // Keys lie between 0 and `max_key`. Returns where the sorted items will be, and overwrites the input.
  const SortItem* Sort(Stream stream, int max_key) const;

 private:
  int count_, tiles_;
  SortItem *items_, *spare_;
  int *tile_counts_, *digit_counts_;
};

}  // namespace jax_deform::cuda
