# add_extension(name sources...) builds a Python module of FFI handlers and installs it in the package.

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import jaxlib, pybind11; print(jaxlib.__path__[0], jaxlib.__version__, pybind11.get_cmake_dir(), sep=';', end='')"
  OUTPUT_VARIABLE build_packages
  COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT build_packages jaxlib_folder jaxlib_version pybind11_DIR)
find_package(pybind11 CONFIG REQUIRED)

function(add_extension name)
  # NO_EXTRAS: link-time optimisation would mix code compiled for different instruction sets.
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${jaxlib_folder}/include)
  target_compile_definitions(${name} PRIVATE JAXLIB_VERSION="${jaxlib_version}")
  target_link_libraries(${name} PRIVATE jax_deform_common)
  # Hidden visibility alone still exports the standard library's templates and the static CUDA runtime.
  if(APPLE)
    file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${name}.exports "_PyInit_${name}\n")
    target_link_options(${name} PRIVATE LINKER:-exported_symbols_list,${CMAKE_CURRENT_BINARY_DIR}/${name}.exports)
  else()
    file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${name}.map "{ global: PyInit_${name}; local: *; };\n")
    target_link_options(${name} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION jax_deform)
endfunction()
