// A pass is one way to compute some of a call's results. chooser.cc lists the passes in order of preference.
//
// Passes see no XLA or Python type, so they also run on their own under sanitizers. The order of every sum must follow
// from the call alone, so that results have the same bits at any thread count and in any workspace.
#pragma once

#include "cpu/problem.h"
#include "cpu/runtime/fit.h"
#include "cpu/runtime/pages.h"
#include "cpu/simd/routines.h"

namespace jax_deform::cpu {

struct Needs {
  int64_t workspace_bytes;
  const char* product;  // the name of its kind of product with the kernel, or ""
};

struct Pass {
  const char* name;
  // Which results the pass would compute. The other two get a problem without the rest. Only `run` reads any buffer.
  Results (*takes)(const Problem& problem, const InstructionSet& instructions);
  Needs (*needs)(const Problem& problem, const InstructionSet& instructions, int cores);
  // Returns false if the pass gave up, such as at a NaN that it cannot contain. Later passes then start afresh.
  bool (*run)(const Pass& pass, const Problem& problem, const InstructionSet& instructions, Workspace workspace,
              const ThreadPool& pool);
};

// Makes a pass from a runner: a class with the members below. `Runner64` serves float64 data.
//
//   Runner(const Problem&, const InstructionSet&, int threads, Arena&)   takes all its memory from the arena
//   static int UsefulThreads(const Problem&)
//   const char* product_name() const
//   bool Run(Team&)
template <class Runner, class Runner64 = Runner>
class PassOf {
 public:
  static constexpr Pass Named(const char* name, decltype(Pass::takes) takes) { return {name, takes, FindNeeds, Run}; }

 private:
  static auto Layout(const Problem& problem, const InstructionSet& instructions) {
    return [&](int threads, Arena& arena) {
      return problem.sizes.float64 ? Runner64(problem, instructions, threads, arena).product_name()
                                   : Runner(problem, instructions, threads, arena).product_name();
    };
  }

  static Needs FindNeeds(const Problem& problem, const InstructionSet& instructions, int cores) {
    const auto lay_out = Layout(problem, instructions);
    Arena counter;
    return {WorkspaceFor(Runner::UsefulThreads(problem), cores, lay_out), lay_out(1, counter)};
  }

  static bool Run(const Pass& pass, const Problem& problem, const InstructionSet& instructions, Workspace workspace,
                  const ThreadPool& pool) {
    const int wanted = std::clamp(pool.threads, 1, Runner::UsefulThreads(problem));
    const int threads = ThreadsThatFit(wanted, workspace.bytes, Layout(problem, instructions));
    if (threads == 0) return false;
    Team team(pool, threads, pass.name);
    const Memory used(workspace.data, threads > 2 ? BytesFor(threads, Layout(problem, instructions)) : 0);
    FaultIn(team, {used, problem.forward ? problem.y : problem.dx, problem.doffset, problem.dmask, problem.dkernel});
    Arena arena(workspace);
    const bool done = problem.sizes.float64 ? Runner64(problem, instructions, threads, arena).Run(team)
                                            : Runner(problem, instructions, threads, arena).Run(team);
    if (done) team.Report();
    return done;
  }
};

}  // namespace jax_deform::cpu
