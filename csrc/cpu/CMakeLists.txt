# The CPU kernels as a library that needs neither Python nor XLA.

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "(\\.simd|\\.bfloat16|/handlers|/module)\\.cc$")
add_library(jax_deform_cpu STATIC ${sources})
target_link_libraries(jax_deform_cpu PUBLIC jax_deform_common)
# Only multiply-adds that are written as such fuse, so the bits do not depend on the compiler's choices.
target_compile_options(jax_deform_cpu PRIVATE -ffp-contract=off)

# Compiles every file named *.<suffix>.cc for one of the vector sets in simd/instruction_set.h.
function(add_loops suffix vector_set vector_bytes)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/*.${suffix}.cc)
  set(target jax_deform_${vector_set}_${suffix})
  add_library(${target} OBJECT ${sources})
  target_link_libraries(${target} PRIVATE jax_deform_common)
  target_compile_definitions(${target} PRIVATE JD_VECTOR_SET=${vector_set} JD_VECTOR_BYTES=${vector_bytes})
  # Without -fno-trapping-math, GCC does not vectorise comparisons. It changes no result.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-trapping-math -Wno-psabi ${ARGN})
  target_sources(jax_deform_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

add_loops(simd baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c -mprfchw -mprefer-vector-width=512)
  add_loops(simd avx2 32 -mavx2 -mfma -mf16c -mprfchw)
  # For tests on a CPU without AVX-512: its vector width, blocking and bfloat16 products, in AVX2's instructions.
  if(JAX_DEFORM_EMULATE_AVX512)
    set(avx512 -mavx2 -mfma -mf16c)
    target_compile_definitions(jax_deform_cpu PRIVATE JD_EMULATED_AVX512)
  else()
    set(bfloat16 -mavx512bf16)
  endif()
  add_loops(simd avx512 64 ${avx512})
  add_loops(bfloat16 avx512 64 ${avx512} ${bfloat16})
endif()
