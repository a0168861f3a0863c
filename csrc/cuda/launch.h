// What every launch has in common. This header needs no CUDA toolkit.
#pragma once

#include <type_traits>

struct CUstream_st;

namespace jax_deform::cuda {

using Stream = CUstream_st*;  // cudaStream_t

constexpr int kThreads = 128;  // in every block

// A launch takes 4 KB of parameters, the kernel struct among them, and 48 KB of static shared memory.
template <class Kernel>
constexpr bool kFitsEveryCard =
    std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4000 && std::is_trivial_v<typename Kernel::Shared> &&
    sizeof(typename Kernel::Shared) <= 48 * 1024;

}  // namespace jax_deform::cuda
