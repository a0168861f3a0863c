cmake_minimum_required(VERSION 3.24)
project(jax_deform LANGUAGES CXX)

set(JAX_DEFORM_CUDA AUTO CACHE STRING "Build the CUDA kernels: PYPI, ON, OFF or AUTO. See docs/cuda.md")
option(JAX_DEFORM_MODULES "Build the Python modules, and not only the CPU kernels" ${PROJECT_IS_TOP_LEVEL})

string(TOUPPER "${JAX_DEFORM_CUDA}" cuda_choice)
if(NOT cuda_choice MATCHES "^(PYPI|AUTO|ON|YES|Y|TRUE|1|OFF|NO|N|FALSE|0|)$")
  message(FATAL_ERROR "JAX_DEFORM_CUDA is '${JAX_DEFORM_CUDA}', but must be PYPI, ON, OFF or AUTO")
endif()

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

include(choose_cuda.cmake)
if(NOT why_no_cuda)
  add_subdirectory(cuda)
endif()

# For the message that a user without the CUDA kernels gets.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/_build.py "WHY_NO_CUDA = r\"\"\"${why_no_cuda}\"\"\"\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build.py DESTINATION jax_deform)
