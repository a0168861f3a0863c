# Machine code for Ampere, Ada and Hopper. The driver compiles the first PTX for Turing, and the last for newer cards.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90)
  set(blackwell sm_100 sm_120)
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

# Blackwell's machine code is assembled from Hopper's PTX. The kernels use nothing newer, and so nvcc need not compile
# their C++ twice more.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_cards ERROR_QUIET)
foreach(card IN LISTS blackwell)
  if(known_cards MATCHES "${card}\n")
    add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:--generate-code=arch=compute_90,code=${card}>)
  endif()
endforeach()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc *.cu)
add_extension(_cuda ${sources})
