#include <algorithm>

#include "common/python_support.h"
#include "cpu/chooser.h"
#include "cpu/handlers.h"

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
  return py::make_tuple(step.algorithm, step.product, py::tuple(results));
}

// The workspace's bytes, and the algorithms that this CPU would run. The workspace suits every instruction set, so that
// a compiled program also runs on another CPU.
template <class Call>
py::tuple Describe(const Call& call, int cores) {
  int64_t bytes = 0;
  for (const InstructionSet& instructions : BuiltInstructionSets())
    bytes = std::max(bytes, WorkspaceBytes(call, instructions, cores));
  py::list steps;
  for (const Step& step : Plan(call, ChosenInstructionSet())) steps.append(Describe(step));
  return py::make_tuple(bytes, steps);
}

py::tuple PlanOf(const NamedAttributes& attributes, const std::map<std::string, bool>& options,
                 const NamedBuffers& named, int cores) {
  const auto get = [&](const char* name) { return ToBuffer(name, named); };
  if (named.count("grid")) {
    const PoolBuffers buffers{get("x"), get("offset"), get("mask"),    get("grid"), get("cotangent"),
                              get("y"), get("dx"),     get("doffset"), get("dmask")};
    const auto read = ReadPoolAttributes([&](const char* name) { return attributes.at(name); });
    return Describe(BindPooling(ToGeometry(attributes), read, buffers), cores);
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
  return Describe(problem, cores);
}

py::list Records(int threads) {
  py::list teams;
  for (const TeamRecord& team : Observe(threads))
    teams.append(py::make_tuple(team.algorithm, team.threads, team.seconds, team.rounds));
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
