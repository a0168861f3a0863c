// Runs a kernel's grid on one host thread. Blocks run one after another. A thread runs until it ends or must wait for
// others, and then keeps its stack (a fiber) while they run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>

struct CUstream_st {};

struct dim3 {
  unsigned x = 0;  // The kernels use no other axis.
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace jax_deform::twin {

// tests/twin/library.py describes these.
struct Controls {
  int64_t order = 1, default_stream = 0, vector_atomics = 1, max_windows_per_launch = INT32_MAX, wrong_card = 0;
  int64_t launches = 0, busiest_thread = 0, vector_atomic_bytes = 0, vector_atomic_sectors = 0;
};
inline Controls controls;
inline CUstream_st xla_stream;
inline int64_t accesses;  // by the running thread

// Counts a launch, a memset or a copy, and throws unless it is on XLA's stream.
void Queue(CUstream_st* stream, const char* what);

// Throws if the launch is one that a card would refuse, or if a thread fails.
void RunGrid(unsigned blocks, int threads, const std::function<void()>& kernel);

// The rest is for a running thread.
[[noreturn]] void Fail(const char* reason);

// Every thread of the block, or of the warp, must come to the same `line`.
void WaitForBlock(int line);
void WaitForWarp(unsigned mask, int line);

// Gives `value` to the warp, and returns the one that `lane` gave.
uint64_t Exchange(unsigned mask, uint64_t value, int lane, int line);

// A card's read-only loads must not touch what the same launch writes. The twin remembers the addresses of the latest
// such loads, and fails a store to one of them.
inline const void* read_only_addresses[1021];
inline const void*& ReadOnlySlot(const void* address) {
  return read_only_addresses[reinterpret_cast<uintptr_t>(address) % std::size(read_only_addresses)];
}

// Counts the bytes of a vector atomic, and the sector of 32 bytes that it touches unless the same instruction of the
// warp has touched that already. An instruction is taken to be the n-th vector atomic of each thread, which is so as
// long as no thread skips one.
void CountVectorAtomic(const void* address, size_t bytes);

// Fills a shared variable with NaN when a block first asks for it, so that reading what no thread wrote shows.
void ClaimShared(void* variable, size_t bytes, uint64_t& last_block);

}  // namespace jax_deform::twin
