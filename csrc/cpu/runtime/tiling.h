// How algorithms share output pixels among threads. A tile is the consecutive output pixels that one task takes, and
// its rows are those pixels. No result depends on these choices.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "cpu/problem.h"
#include "cpu/runtime/arena.h"
#include "cpu/runtime/team.h"

namespace jax_deform::cpu {

// The more rows a tile has, the more of them share each load of the kernel into the L1 cache. Both limits are multiples
// of the 6 rows that a matrix product keeps in registers.
constexpr int kMaxTileRows = 96, kMinTileRows = 6;
constexpr int kMaxThreads = 64;

// `gather` has no kernel to share, and its pixels may be so cheap that a task needs kPointsPerTask samples.
inline int MostTileRows(const Sizes& sizes) {
  constexpr int kPointsPerTask = 2048;
  return sizes.has_kernel() ? kMaxTileRows : std::max(kMaxTileRows, kPointsPerTask / sizes.samples_per_pixel());
}

// The most threads that `work` multiply-adds repay. The caller wakes the threads one by one, each at the cost of about
// kWakeCost multiply-adds, so n threads take n * kWakeCost + work / n. This also gives a small call a small workspace.
inline int ThreadsRepaidBy(double work) {
  constexpr double kWakeCost = 1 << 18;
  return static_cast<int>(std::clamp<double>(std::sqrt(work / kWakeCost), 1, kMaxThreads));
}

// The most threads that a call repays, if they work on one kernel's images at a time.
inline int UsefulThreads(const Problem& p) {
  constexpr double kSampleCost = 256, kChannelCost = 8;
  const Sizes& sizes = p.sizes;
  const double outputs = sizes.has_kernel() ? sizes.features / sizes.feature_groups : 0;
  const double per_pixel = kSampleCost * sizes.samples_per_pixel() + (kChannelCost + outputs) * sizes.column_size();
  return static_cast<int>(std::min<int64_t>(ThreadsRepaidBy(per_pixel * p.run_pixels()), p.run_pixels()));
}

// The rows of a tile, at most `most`, such that each thread gets an equal number of tiles. The number is a multiple of
// kMinTileRows, or only even if that multiple would leave many threads idle.
inline int TileRows(int64_t pixels, int most, int threads) {
  const int64_t tiles = RoundUp<int64_t>(CeilDiv<int64_t>(pixels, most), threads), rows = CeilDiv(pixels, tiles);
  const int64_t multiple = threads > 2 && rows < 4 * kMinTileRows ? 2 : kMinTileRows;
  return static_cast<int>(std::min<int64_t>(RoundUp(rows, multiple), most));
}

// Calls body(begin, end) over [0, count), in tasks large enough to repay taking them.
template <class Body>
void ForEachChunk(Team& team, int64_t count, int64_t item_bytes, const Body& body) {
  const int64_t chunk = CeilDiv<int64_t>(128 << 10, item_bytes);
  team.Run(CeilDiv(count, chunk), [&](int64_t task, int) { body(task * chunk, std::min(count, (task + 1) * chunk)); });
}

// Prefetches a range of bytes. The hardware's own prefetchers lose track of a stream that is read or written in short
// bursts between other work.
template <bool kWrite>
void FetchAhead(const void* first, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(first) + i), kWrite, 2);
  asm volatile("");  // GCC deletes every call of a function that does nothing but prefetch.
}

// Prefetches rows of `width` elements of an array, from element `start` on. The rows may lie past the array's end.
template <bool kWrite>
void FetchRowsAhead(const void* array, Dtype dtype, int64_t start, int rows, int64_t width, int64_t stride) {
  if (width == stride) width *= rows, rows = 1;
  const int size = SizeOf(dtype);
  for (int row = 0; row < rows; ++row) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(array) + (start + row * stride) * size;
    FetchAhead<kWrite>(reinterpret_cast<const void*>(first - first % kCacheLine), first % kCacheLine + width * size);
  }
}

inline void Clear(Team& team, void* data, int64_t bytes) {
  ForEachChunk(team, bytes, 1,
               [&](int64_t begin, int64_t end) { std::memset(static_cast<char*>(data) + begin, 0, end - begin); });
}

inline void Clear(Team& team, const Operand& operand) {
  Clear(team, operand.data, operand.size() * SizeOf(operand.dtype));
}

// One result of `take()` for each thread.
template <class Take>
auto ForEachThread(int threads, const Take& take) {
  std::vector<decltype(take())> scratch;
  scratch.reserve(threads);
  for (int i = 0; i < threads; ++i) scratch.push_back(take());
  return scratch;
}

}  // namespace jax_deform::cpu
