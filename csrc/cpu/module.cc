#include <pybind11/pybind11.h>

#include <algorithm>

#include "cpu/handlers.h"
#include "cpu/instruction_set.h"
#include "cpu/passes.h"

namespace jax_deform::cpu {
namespace {

namespace py = pybind11;
using namespace py::literals;

py::dict Handlers() {
  return py::dict("jax_deform_cpu_forward"_a = py::capsule(reinterpret_cast<void*>(JaxDeformCpuForward)),
                  "jax_deform_cpu_backward"_a = py::capsule(reinterpret_cast<void*>(JaxDeformCpuBackward)));
}

// Enough for every instruction set, so that a compiled program does not depend on the CPU that compiled it.
int64_t WorkspaceBytes(bool backward, bool float64, int rank, int taps, int channels, int groups, int features,
                       int feature_groups, int64_t images, int64_t pixels, int64_t unshared_dx_size, bool half_dx) {
  const Sizes sizes{float64,        rank,   taps,   channels,         groups, features,
                    feature_groups, images, pixels, unshared_dx_size, half_dx};
  int64_t bytes = 0;
  for (const InstructionSet* instructions : BuiltInstructionSets()) {
    bytes = std::max(bytes, (backward ? BackwardWorkspace : ForwardWorkspace)(sizes, *instructions));
  }
  return bytes;
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.attr("jaxlib_version") = JAXLIB_VERSION;
  module.attr("instruction_set") = ChosenInstructionSet().name;
  module.def("handlers", Handlers);
  module.def("workspace_bytes", WorkspaceBytes, py::kw_only(), "backward"_a, "float64"_a, "rank"_a, "taps"_a,
             "channels"_a, "groups"_a, "features"_a, "feature_groups"_a, "images"_a, "pixels"_a, "unshared_dx_size"_a,
             "half_dx"_a);
}

}  // namespace jax_deform::cpu
