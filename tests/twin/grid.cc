// `makecontext` only gives each fiber its stack. Switches are `_longjmp`s, which make no system call.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#ifdef __APPLE__
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#endif

#include "grid.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

namespace jax_deform::twin {
namespace {

constexpr int kWarpSize = 32, kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 * 1024, kSectorBytes = 32;

struct Fiber {
  jmp_buf start;  // Jumping here runs the current thread from its beginning.
  alignas(64) char stack[64 * 1024];
};

struct Thread {
  Fiber* fiber;  // null until it starts
  int64_t accesses;
  int exchanges, vector_atomics;
};

struct Barrier {
  std::vector<int> waiting;
  int line;
};

// Plain variables are faster than thread-local ones, so XLA's threads take turns.
std::mutex one_at_a_time;
const std::function<void()>* running_kernel;
std::vector<std::unique_ptr<Fiber>> fibers;
std::vector<Fiber*> free_fibers;
Thread threads[kMaxThreads];
jmp_buf resume[kMaxThreads], host;
std::vector<int> ready;  // The last runs first, so each barrier reverses the order.
Barrier block_barrier, warp_barriers[kMaxThreads / kWarpSize];
uint64_t exchanged[2][kMaxThreads];
std::vector<std::tuple<int, int, uintptr_t>> sectors_touched;  // by the block: the warp, its instruction, the sector
uint64_t blocks_started;
size_t shared_bytes;
int unfinished;
const char* failure;

[[noreturn]] void RunNext() {
  if (ready.empty()) _longjmp(host, 1);
  threadIdx.x = ready.back();
  ready.pop_back();
  Thread& thread = threads[threadIdx.x];
  accesses = thread.accesses;
  if (thread.fiber) _longjmp(resume[threadIdx.x], 1);
  thread.fiber = free_fibers.back();
  free_fibers.pop_back();
  _longjmp(thread.fiber->start, 1);
}

// A thread that ends hands its fiber to the next, so a kernel that never waits uses only one.
void FiberMain() {
  if (!_setjmp(fibers.back()->start)) _longjmp(host, 1);
  (*running_kernel)();
  controls.busiest_thread = std::max(controls.busiest_thread, accesses);
  free_fibers.push_back(threads[threadIdx.x].fiber);
  --unfinished;
  RunNext();
}

void AddFiber() {
  fibers.emplace_back(new Fiber);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers.back()->stack;
  context.uc_stack.ss_size = sizeof(Fiber::stack);
  context.uc_link = nullptr;
  makecontext(&context, FiberMain, 0);
  if (!_setjmp(host)) setcontext(&context);
}

void RunBlock(const std::vector<int>& order) {
  ++blocks_started;
  shared_bytes = 0;
  sectors_touched.clear();
  ready = order;
  unfinished = blockDim.x;
  std::fill_n(threads, blockDim.x, Thread{});
  if (!_setjmp(host)) RunNext();
  if (failure) throw std::runtime_error(failure);
  if (unfinished) throw std::runtime_error("some threads wait at a barrier that others never reach");
  std::sort(sectors_touched.begin(), sectors_touched.end());
  controls.vector_atomic_sectors +=
      std::unique(sectors_touched.begin(), sectors_touched.end()) - sectors_touched.begin();
}

void Wait(Barrier& barrier, size_t count, int line) {
  if (!barrier.waiting.empty() && barrier.line != line) Fail("threads wait for each other at different barriers");
  if (barrier.waiting.size() + 1 == count) {
    ready.insert(ready.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
    return;
  }
  barrier.line = line;
  barrier.waiting.push_back(threadIdx.x);
  threads[threadIdx.x].accesses = accesses;
  if (!_setjmp(resume[threadIdx.x])) RunNext();
}

// Visits every index below `count`, from a start and in steps that depend on `controls.order`.
template <class Body>
void InSomeOrder(int64_t count, const Body& body) {
  int64_t step = 1 + 58 * controls.order, index = 37 * controls.order % count;
  while (std::gcd(step, count) != 1) ++step;
  for (int64_t i = 0; i < count; ++i, index = (index + step) % count) body(index);
}

}  // namespace

void Queue(CUstream_st* stream, const char* what) {
  if (stream != &xla_stream) throw std::runtime_error(std::string(what) + " is not on the stream that XLA gave");
  const std::lock_guard lock(one_at_a_time);
  ++controls.launches;
}

void RunGrid(unsigned blocks, int block_size, const std::function<void()>& kernel) {
  if (blocks == 0 || blocks > INT32_MAX || block_size <= 0 || block_size > kMaxThreads) {
    throw std::runtime_error("a launch has an invalid configuration");
  }
  const std::lock_guard lock(one_at_a_time);
  while (fibers.size() < static_cast<size_t>(block_size)) AddFiber();
  // A launch that failed left its threads where they were.
  free_fibers.clear();
  for (const auto& fiber : fibers) free_fibers.push_back(fiber.get());
  block_barrier.waiting.clear();
  for (Barrier& barrier : warp_barriers) barrier.waiting.clear();
  failure = nullptr;
  std::fill(std::begin(read_only_addresses), std::end(read_only_addresses), nullptr);

  running_kernel = &kernel;
  gridDim.x = blocks;
  blockDim.x = block_size;
  std::vector<int> order;
  InSomeOrder(block_size, [&](int64_t thread) { order.push_back(thread); });
  InSomeOrder(blocks, [&](int64_t block) {
    blockIdx.x = block;
    RunBlock(order);
  });
}

void Fail(const char* reason) {
  failure = reason;
  _longjmp(host, 1);
}

void WaitForBlock(int line) { Wait(block_barrier, blockDim.x, line); }

void WaitForWarp(unsigned mask, int line) {
  if (mask != ~0u) Fail("the twin synchronises only whole warps");
  Wait(warp_barriers[threadIdx.x / kWarpSize], kWarpSize, line);
}

// Two sets of slots take turns, since a thread may give its next value before the others have read this one.
uint64_t Exchange(unsigned mask, uint64_t value, int lane, int line) {
  uint64_t* const slots = exchanged[threads[threadIdx.x].exchanges++ % 2];
  slots[threadIdx.x] = value;
  WaitForWarp(mask, line);
  return slots[threadIdx.x / kWarpSize * kWarpSize + lane % kWarpSize];
}

void CountVectorAtomic(const void* address, size_t bytes) {
  controls.vector_atomic_bytes += bytes;
  sectors_touched.emplace_back(threadIdx.x / kWarpSize, threads[threadIdx.x].vector_atomics++,
                               reinterpret_cast<uintptr_t>(address) / kSectorBytes);
}

void ClaimShared(void* variable, size_t bytes, uint64_t& last_block) {
  if (last_block == blocks_started) return;
  last_block = blocks_started;
  if ((shared_bytes += bytes) > kMaxSharedBytes) Fail("a block has more than 48 KB of shared memory");
  std::memset(variable, 0xff, bytes);
}

}  // namespace jax_deform::twin
