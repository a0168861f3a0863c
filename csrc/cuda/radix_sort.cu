// Each pass sorts by one digit, the lowest first: count each tile's digits, sum those counts, and move the items.
#include <utility>

#include "cuda/device.h"
#include "cuda/radix_sort.h"

namespace jax_deform::cuda {
namespace {

// A counter for every digit and thread, and the tile itself, fill 34 KB of shared memory.
constexpr int kDigitBits = 6, kDigits = 1 << kDigitBits;
constexpr int kItemsPerThread = 16, kItemsPerTile = kItemsPerThread * kThreads;
static_assert(kDigits <= kThreads && kItemsPerTile <= UINT16_MAX);

// Replaces each value by the sum of those before it, plus `sum`. Returns the sum of all.
template <class Int>
JD_DEVICE int ExclusiveSum(Int* values, int count, int sum = 0) {
  for (int i = 0; i < count; ++i) {
    const int value = values[i];
    values[i] = static_cast<Int>(sum);
    sum += value;
  }
  return sum;
}

// How many of `total` things lie in the part that starts at `first` and holds at most `limit`.
JD_DEVICE int PartSize(int total, int first, int limit) {
  return total <= first ? 0 : total - first < limit ? total - first : limit;
}

struct Pass {
  // The odd row lengths avoid bank conflicts.
  struct Tile {
    SortItem items[kThreads][kItemsPerThread + 1];
    uint16_t before[kDigits][kThreads + 2];  // how many of the tile's items with this digit earlier threads hold
    int per_digit[kDigits];
  };

  const SortItem* from;
  SortItem* to;
  int* tile_counts;   // (digits, tiles)
  int* digit_counts;  // (digits)
  int count, tiles, shift;

  JD_DEVICE int DigitOf(SortItem item) const { return item.key >> shift & (kDigits - 1); }
  JD_DEVICE int SizeOfTile(int tile) const { return PartSize(count, tile * kItemsPerTile, kItemsPerTile); }

  // A thread holds consecutive items, which is what keeps the sort stable.
  JD_DEVICE int HeldBy(int tile, int thread) const {
    return PartSize(SizeOfTile(tile), thread * kItemsPerThread, kItemsPerThread);
  }

  // Phases that fill `shared`, with the tile's count of each digit in `per_digit`.
  JD_DEVICE void CountDigits(int tile, Tile& shared) const {
    Phase([&](int thread) {
      for (int i = thread; i < SizeOfTile(tile); i += kThreads) {
        shared.items[i / kItemsPerThread][i % kItemsPerThread] = from[tile * kItemsPerTile + i];
      }
    });
    Phase([&](int thread) {
      for (int digit = 0; digit < kDigits; ++digit) shared.before[digit][thread] = 0;
      for (int i = 0; i < HeldBy(tile, thread); ++i) ++shared.before[DigitOf(shared.items[thread][i])][thread];
    });
    Phase([&](int digit) {
      if (digit < kDigits) shared.per_digit[digit] = ExclusiveSum(shared.before[digit], kThreads);
    });
  }
};

struct CountKernel : Pass {
  using Shared = Tile;

  JD_DEVICE void operator()(int64_t tile, Shared& shared) const {
    CountDigits(static_cast<int>(tile), shared);
    Phase([&](int digit) {
      if (digit < kDigits) tile_counts[digit * tiles + tile] = shared.per_digit[digit];
    });
  }
};

// A block turns one digit's counts into the number in all earlier tiles.
struct SumCountsKernel : Pass {
  using Shared = int[kThreads];

  JD_DEVICE void operator()(int64_t digit, Shared& sums) const {
    int* const counts = tile_counts + digit * tiles;
    const int part = CeilDiv(tiles, kThreads);
    Phase([&](int thread) {
      sums[thread] = 0;
      for (int i = 0; i < PartSize(tiles, thread * part, part); ++i) sums[thread] += counts[thread * part + i];
    });
    Phase([&](int thread) {
      if (thread == 0) digit_counts[digit] = ExclusiveSum(sums, kThreads);
    });
    Phase([&](int thread) {
      if (const int size = PartSize(tiles, thread * part, part))
        ExclusiveSum(counts + thread * part, size, sums[thread]);
    });
  }
};

struct MoveKernel : Pass {
  using Shared = Tile;

  JD_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int tile = static_cast<int>(block);
    CountDigits(tile, shared);
    Phase([&](int digit) {
      if (digit >= kDigits) return;
      int start = tile_counts[digit * tiles + tile];
      for (int lower = 0; lower < digit; ++lower) start += digit_counts[lower];
      shared.per_digit[digit] = start;
    });
    Phase([&](int thread) {
      for (int i = 0; i < HeldBy(tile, thread); ++i) {
        const SortItem item = shared.items[thread][i];
        const int digit = DigitOf(item);
        to[shared.per_digit[digit] + shared.before[digit][thread]++] = item;
      }
    });
  }
};

}  // namespace

RadixSort::RadixSort(Arena& arena, int count)
    : count_(count),
      tiles_(static_cast<int>(CeilDiv<int64_t>(count, kItemsPerTile))),
      items_(arena.Take<SortItem>(count)),
      spare_(arena.Take<SortItem>(count)),
      tile_counts_(arena.Take<int>(kDigits * tiles_)),
      digit_counts_(arena.Take<int>(kDigits)) {}

const SortItem* RadixSort::Sort(Stream stream, int max_key) const {
  SortItem *from = items_, *to = spare_;
  for (int shift = 0; int64_t{max_key} >> shift != 0; shift += kDigitBits) {
    const Pass pass{from, to, tile_counts_, digit_counts_, count_, tiles_, shift};
    Launch(stream, tiles_, CountKernel{pass});
    Launch(stream, kDigits, SumCountsKernel{pass});
    Launch(stream, tiles_, MoveKernel{pass});
    std::swap(from, to);
  }
  return from;
}

}  // namespace jax_deform::cuda
