// jax_deform._cuda. Neither importing it nor asking for a plan makes a CUDA call, so they need no driver.
#include "common/python_support.h"
#include "cuda/handlers.h"
#include "cuda/plan.h"

namespace jax_deform::cuda {
namespace {

namespace py = pybind11;
using namespace py::literals;

py::dict Handlers() {
  return py::dict(
      "jax_deform_cuda_gather_forward"_a = py::capsule(reinterpret_cast<void*>(jax_deform_cuda_gather_forward)),
      "jax_deform_cuda_gather_backward"_a = py::capsule(reinterpret_cast<void*>(jax_deform_cuda_gather_backward)));
}

Plan PlanNamed(const NamedAttributes& attributes, const NamedBuffers& named, size_t shard_rank, bool reproducible,
               int64_t slabs, int64_t workspace_bytes) {
  const auto get = [&](const char* name) { return ToBuffer(name, named); };
  return MakePlan(ToGeometry(attributes), get, shard_rank, {reproducible, slabs}, workspace_bytes);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.attr("jaxlib_version") = JAXLIB_VERSION;
  module.def("handlers", Handlers);
  module.def("plan", PlanNamed, "attributes"_a, "buffers"_a, "shard_rank"_a, "reproducible"_a, "slabs"_a,
             "workspace_bytes"_a);
}

}  // namespace jax_deform::cuda
