// jax_deform._cuda. Importing it makes no CUDA call, so it needs no driver.
#include <pybind11/pybind11.h>

#include "cuda/handlers.h"

namespace py = pybind11;

PYBIND11_MODULE(_cuda, module) {
  module.attr("jaxlib_version") = JAXLIB_VERSION;
  module.def("handlers", [] {
    py::dict handlers;
    handlers["jax_deform_cuda_gather_forward"] = py::capsule(reinterpret_cast<void*>(jax_deform_cuda_gather_forward));
    handlers["jax_deform_cuda_gather_backward"] = py::capsule(reinterpret_cast<void*>(jax_deform_cuda_gather_backward));
    return handlers;
  });
}
