// Fits an algorithm's threads to its workspace. The workspace is sized while a program is compiled, but the thread pool
// is known only when the program runs, perhaps on another machine.
//
// These functions take `lay_out(threads, arena)`, which takes from the arena all the memory that so many threads need.
#pragma once

#include <algorithm>

#include "cpu/runtime/arena.h"

namespace jax_deform::cpu {

template <class LayOut>
int64_t BytesFor(int threads, const LayOut& lay_out) {
  Arena counter;
  lay_out(threads, counter);
  return counter.used();
}

// The most threads, up to `most`, that fit in `bytes`. It is 0 if even one does not fit.
template <class LayOut>
int ThreadsThatFit(int most, int64_t bytes, const LayOut& lay_out) {
  int fitting = 0;
  for (int tried = most; fitting < most; tried = (fitting + most + 1) / 2) {
    BytesFor(tried, lay_out) <= bytes ? fitting = tried : most = tried - 1;
  }
  return fitting;
}

// The bytes to ask for on a machine with `cores` cores, for a call that has enough work for `useful` threads.
template <class LayOut>
int64_t WorkspaceFor(int useful, int cores, const LayOut& lay_out) {
  // Up to kSmallBytes, memory is not worth saving, so a workspace also has room for more threads than there are cores.
  constexpr int64_t kSmallBytes = 8 << 20, kBytesForTwoCores = 48 << 20, kBytesPerFurtherCore = 4'000'000;
  const auto within = [&](int most, int64_t bytes) {
    return BytesFor(std::max(ThreadsThatFit(most, bytes, lay_out), 1), lay_out);
  };
  const int64_t for_two = std::max(BytesFor(1, lay_out), BytesFor(std::min({useful, cores, 2}), lay_out));
  const int64_t allowed = std::max(for_two, kBytesForTwoCores) + kBytesPerFurtherCore * std::max(cores - 2, 0);
  return std::max({for_two, within(std::min(useful, cores), allowed), within(useful, kSmallBytes)});
}

}  // namespace jax_deform::cpu
