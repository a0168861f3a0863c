#include <algorithm>

#include "common/python_support.h"
#include "cpu/chooser.h"
#include "cpu/handlers.h"
#include "cpu/passes/pool/pool.h"

namespace jax_deform::cpu {
namespace {

namespace py = pybind11;
using namespace py::literals;

py::dict Handlers() {
  return py::dict("jax_deform_cpu_forward"_a = py::capsule(reinterpret_cast<void*>(JaxDeformCpuForward)),
                  "jax_deform_cpu_backward"_a = py::capsule(reinterpret_cast<void*>(JaxDeformCpuBackward)),
                  "jax_deform_cpu_pool_forward"_a = py::capsule(reinterpret_cast<void*>(JaxDeformCpuPool)),
                  "jax_deform_cpu_pool_backward"_a = py::capsule(reinterpret_cast<void*>(JaxDeformCpuPool)));
}

py::tuple Describe(const Step& step) {
  py::list results;
  for (size_t bit = 0; bit < std::size(kResultNames); ++bit) {
    if (step.results >> bit & 1) results.append(kResultNames[bit]);
  }
  return py::make_tuple(step.pass, step.product, py::tuple(results));
}

// The workspace's bytes, and the passes that this CPU would run. The workspace suits every instruction set, so that a
// compiled program also runs on another CPU.
py::tuple PlanOf(const NamedAttributes& attributes, const std::map<std::string, bool>& options,
                 const NamedBuffers& named, int cores) {
  const auto get = [&](const char* name) { return ToBuffer(name, named); };
  py::list steps;
  if (named.count("grid")) {
    const PoolBuffers buffers{get("x"), get("offset"), get("mask"),    get("grid"), get("cotangent"),
                              get("y"), get("dx"),     get("doffset"), get("dmask")};
    const auto read = ReadPoolAttributes([&](const char* name) { return attributes.at(name); });
    const Pooling pooling = BindPooling(ToGeometry(attributes), read, buffers);
    steps.append(Describe({PoolPassName(pooling), "", pooling.results()}));
    return py::make_tuple(PoolWorkspace(pooling, cores), steps);
  }
  const bool backward = named.count("cotangent");
  const Buffers buffers{{get("x"), get("offset"), get("mask"), get("dx"), get("doffset"), get("dmask")},
                        get("kernel"),
                        get("bias"),
                        get(backward ? "cotangent" : "y"),
                        get("dkernel"),
                        get("dbias")};
  const Problem problem = (backward ? BackwardProblem : ForwardProblem)(
      ToGeometry(attributes), buffers, ReadOptions([&](const char* name) { return options.at(name); }));
  int64_t bytes = 0;
  for (const InstructionSet& instructions : BuiltInstructionSets())
    bytes = std::max(bytes, WorkspaceBytes(problem, instructions, cores));
  for (const Step& step : Plan(problem, ChosenInstructionSet())) steps.append(Describe(step));
  return py::make_tuple(bytes, steps);
}

py::list Records(int threads) {
  py::list teams;
  for (const TeamRecord& team : Observe(threads))
    teams.append(py::make_tuple(team.pass, team.threads, team.seconds, team.rounds));
  return teams;
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.attr("jaxlib_version") = JAXLIB_VERSION;
  module.attr("instruction_set") = ChosenInstructionSet().name;
  module.def("handlers", Handlers);
  module.def("plan", PlanOf, "attributes"_a, "options"_a, "buffers"_a, "cores"_a);
  module.def("observe", Records, "threads"_a);
}

}  // namespace jax_deform::cpu
