// Small kernels, right and wrong, and what the twin makes of each. test_twin.py reads the lines that this prints.
#include <iostream>
#include <set>

#include "cuda/launch.h"

namespace jax_deform::cuda {
namespace {

constexpr int kBlockSize = 96;

template <bool kBarrier>
__global__ void SumBlock(float* total) {
  float* const of_warps = Shared<float[kBlockSize / kWarpSize]>();
  float sum = static_cast<float>(threadIdx.x);
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = sum;
  if (kBarrier) __syncthreads();
  if (threadIdx.x == 0) atomicAdd(total, of_warps[0] + of_warps[1] + of_warps[2]);
}

__global__ void ShuffleAfterReturn(float* total) {
  if (threadIdx.x == 40) return;
  *total = __shfl_sync(kWholeWarp, 1.0f, 0);
}

__global__ void DivergentBarriers(float*) {
  if (threadIdx.x % 2 == 0) __syncthreads();
  if (threadIdx.x % 2 == 1) __syncthreads();
}

__global__ void MisalignedLoad(float* total) { *total = As<float4>(total + 1).x; }

__global__ void StoreAfterReadOnlyLoad(float* total) {
  const float before = __ldg(total);
  As<float>(total) = before + 1;
}

// Each thread adds both halves of a sector of its own, in two instructions.
__global__ void AddHalfSectors(float*) {
  alignas(32) static float sectors[kBlockSize][8];
  for (int half = 0; half < 2; ++half) AddVector(sectors[threadIdx.x] + 4 * half, {});
}

__global__ void TooMuchShared(float* total) { *total = Shared<float[12 * 1024 + 1]>()[0]; }

// Prints the distinct outcomes over several orders of the threads.
void Report(const char* name, void (*kernel)(float*), int block_size = kBlockSize) {
  std::set<std::string> outcomes;
  for (twin::controls.order = 0; twin::controls.order < 3; ++twin::controls.order) {
    alignas(16) float total[8] = {};
    try {
      Launch(kernel, 2 * block_size, block_size, &twin::xla_stream, total + 0);
      outcomes.insert(std::isnan(total[0]) ? "NaN" : std::to_string(static_cast<int>(total[0])));
    } catch (const std::runtime_error& error) {
      outcomes.insert(error.what());
    }
  }
  for (const std::string& outcome : outcomes) std::cout << name << ": " << outcome << "\n";
}

}  // namespace
}  // namespace jax_deform::cuda

int main() {
  using namespace jax_deform::cuda;
  Report("missing barrier", SumBlock<false>);
  Report("shuffle after return", ShuffleAfterReturn);
  Report("divergent barriers", DivergentBarriers);
  Report("misaligned load", MisalignedLoad);
  Report("read-only load", StoreAfterReadOnlyLoad);
  Report("shared memory", TooMuchShared);
  Report("large block", SumBlock<true>, 2048);
  Report("right", SumBlock<true>);

  using namespace jax_deform::twin;
  Launch(AddHalfSectors, kBlockSize, kBlockSize, &xla_stream, nullptr);
  std::cout << "sectors for 32 bytes: " << 32 * controls.vector_atomic_sectors / controls.vector_atomic_bytes << "\n";
}
