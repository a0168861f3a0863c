# Checks the CPU kernels without Python or XLA, so that they can run under any sanitizer and on an emulated CPU.
cmake_minimum_required(VERSION 3.24)
project(kernel_check LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(JAX_DEFORM_CUDA OFF CACHE STRING "")
option(WIDE_VECTORS "Emulate the AVX-512 loops, so that a CPU with only AVX2 checks them too" OFF)
set(JAX_DEFORM_EMULATE_AVX512 ${WIDE_VECTORS})
add_subdirectory(../../csrc csrc)

find_package(Threads REQUIRED)
add_executable(kernel_check kernel_check.cc)
target_link_libraries(kernel_check PRIVATE jax_deform_cpu Threads::Threads)
