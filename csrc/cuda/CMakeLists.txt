# Machine code for Ampere, Ada and Hopper. The driver compiles the PTX for any other card from Turing on.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

add_extension(_cuda
  module.cc handlers.cc atomic_scatter.cu forward.cu radix_sort.cu sample_gradients.cu sorted_scatter.cu)
