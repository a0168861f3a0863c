cmake_minimum_required(VERSION 3.24)
project(jax_deform LANGUAGES CXX)

set(JAX_DEFORM_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO to build them if nvcc is found")
option(JAX_DEFORM_MODULES "Build the Python modules, and not only the CPU kernels" ${PROJECT_IS_TOP_LEVEL})

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

add_library(jax_deform_common STATIC common/batch.cc common/geometry.cc common/sampling.cc)
target_include_directories(jax_deform_common PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})

add_subdirectory(cpu)
if(NOT JAX_DEFORM_MODULES)
  return()
endif()

include(extension.cmake)
add_extension(_cpu cpu/handlers.cc cpu/module.cc)
target_link_libraries(_cpu PRIVATE jax_deform_cpu)

string(TOUPPER "${JAX_DEFORM_CUDA}" cuda_choice)
if(cuda_choice STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    add_subdirectory(cuda)
  endif()
elseif(cuda_choice)
  add_subdirectory(cuda)
endif()
