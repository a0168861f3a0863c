# Decides from JAX_DEFORM_CUDA whether the CUDA kernels are built. Sets why_no_cuda to the reason if they are not.

# The kernels use atomicAdd on float4, which older toolkits do not declare.
set(oldest_cuda 12.1)

# Sets why_no_cuda if the system has no nvcc, or too old a one. CMake's own search cannot tell, because an old nvcc
# may fail it with an obscure error. So this looks in the same places, in the same order.
function(check_system_nvcc)
  if(CMAKE_CUDA_COMPILER)
    list(GET CMAKE_CUDA_COMPILER 0 nvcc)
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS unused_arguments)
  else()
    find_program(nvcc nvcc PATHS "$ENV{CUDA_PATH}/bin" NO_CACHE)
  endif()
  if(NOT nvcc)
    set(why_no_cuda "no nvcc was found by way of CUDACXX or PATH" PARENT_SCOPE)
    return()
  endif()

  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" release "${banner}")
  if(release AND CMAKE_MATCH_1 VERSION_LESS oldest_cuda)
    set(why_no_cuda "${nvcc} is from CUDA ${CMAKE_MATCH_1}, and the kernels need ${oldest_cuda} or later" PARENT_SCOPE)
  endif()
endfunction()

set(why_no_cuda "")
if(cuda_choice STREQUAL "PYPI")
  include(${CMAKE_CURRENT_LIST_DIR}/pypi_toolkit.cmake)
elseif(cuda_choice STREQUAL "AUTO")
  check_system_nvcc()
  if(NOT why_no_cuda)
    include(CheckLanguage)
    check_language(CUDA)
    if(NOT CMAKE_CUDA_COMPILER)
      set(why_no_cuda "nvcc could not compile a test program (JAX_DEFORM_CUDA=ON shows the error)")
    endif()
  endif()
elseif(cuda_choice)
  check_system_nvcc()
  if(why_no_cuda)
    message(FATAL_ERROR "JAX_DEFORM_CUDA is ${JAX_DEFORM_CUDA}, but ${why_no_cuda}. Set CUDACXX to the nvcc of CUDA "
      "${oldest_cuda} or later, or set JAX_DEFORM_CUDA=PYPI, which needs no toolkit.")
  endif()
else()
  set(why_no_cuda "JAX_DEFORM_CUDA was OFF")
endif()

if(why_no_cuda)
  message(STATUS "Building for the CPU alone: ${why_no_cuda}")
endif()
