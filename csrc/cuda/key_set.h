// A hash set in device memory that many threads fill at once. It gives each key a slot, by which callers index arrays
// of their own.
#pragma once

#include "cuda/device.h"

namespace jax_deform::cuda {

// The high bits of the result look random, even for evenly spaced values. The factor is 2^64 over the golden ratio.
JD_DEVICE uint64_t Scramble(uint64_t value) {
  constexpr uint64_t kFactor = 0x9e3779b97f4a7c15;
  value = (value + 1) * kFactor;
  value = (value ^ value >> 32) * kFactor;
  return (value ^ value >> 32) * kFactor;
}

// A number below `count` that depends only on `value`.
JD_DEVICE uint64_t HashBelow(uint64_t count, uint64_t value) { return __umul64hi(Scramble(value), count); }

// It starts as zeros. It must have more slots than keys, or a search never ends.
struct KeySet {
  using Entry = unsigned long long;  // a key plus 1, or 0 in a free slot
  static constexpr uint64_t kNoSlot = ~uint64_t{0};

  Entry* entries;
  uint64_t slots;

  JD_DEVICE uint64_t Insert(uint64_t key) const {
    for (uint64_t slot = HashBelow(slots, key);; slot = After(slot)) {
      const Entry found = atomicCAS(entries + slot, Entry{0}, Entry{key + 1});
      if (found == 0 || found == key + 1) return slot;
    }
  }

  // The rest is for a later launch than the one that inserts.
  JD_DEVICE uint64_t Find(uint64_t key) const {
    for (uint64_t slot = HashBelow(slots, key); Holds(slot); slot = After(slot)) {
      if (KeyIn(slot) == key) return slot;
    }
    return kNoSlot;
  }

  JD_DEVICE bool Holds(uint64_t slot) const { return entries[slot] != 0; }
  JD_DEVICE uint64_t KeyIn(uint64_t slot) const { return entries[slot] - 1; }

 private:
  JD_DEVICE uint64_t After(uint64_t slot) const { return slot + 1 < slots ? slot + 1 : 0; }
};

}  // namespace jax_deform::cuda
