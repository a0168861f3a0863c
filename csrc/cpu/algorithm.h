// An algorithm is one way to compute some of a call's results. chooser.cc lists the algorithms in order of preference.
// A call is a Problem, which is a convolution or a `gather`, or else a Pooling.
//
// Algorithms see no XLA or Python type, so they also run on their own under sanitizers. The order of every sum must
// follow from the call alone, so that results have the same bits at any thread count and in any workspace.
#pragma once

#include "cpu/problem.h"
#include "cpu/runtime/fit.h"
#include "cpu/runtime/pages.h"
#include "cpu/simd/routines.h"

namespace jax_deform::cpu {

struct Needs {
  int64_t workspace_bytes;
  const char* product;  // the name of the algorithm's kind of product with the kernel, or ""
};

enum class Role {
  kComputes,
  kMayGiveUp,         // It may find values that it cannot handle. Later algorithms then compute its results afresh.
  kTakesSomeBatches,  // At another batch size, a later algorithm may take its place.
  kPatches,           // It corrects a result that an earlier algorithm has computed.
};

template <class Call>
struct Algorithm {
  const char* name;
  Role role;
  // Which results the algorithm would compute. `needs` and `run` get a call that asks for only those results.
  Results (*takes)(const Call& call, const InstructionSet& instructions);
  Needs (*needs)(const Call& call, const InstructionSet& instructions, int cores);
  // The only member that reads the buffers. Returns false if the algorithm gave up.
  bool (*run)(const char* name, const Call& call, const InstructionSet& instructions, Workspace workspace,
              const ThreadPool& pool);
};

// Makes an algorithm from a runner, which is a class with the members below. `Runner64` serves float64 data.
//
//   Runner(const Call&, const InstructionSet&, int threads, Arena&)   takes all its memory from the arena
//   static int UsefulThreads(const Call&)
//   const char* product_name() const
//   bool Run(Team&)
template <class Runner, class Runner64 = Runner, class Call = Problem>
class AlgorithmOf {
 public:
  static constexpr Algorithm<Call> Named(const char* name, decltype(Algorithm<Call>::takes) takes,
                                         Role role = Role::kComputes) {
    return {name, role, takes, FindNeeds, Run};
  }

 private:
  static auto Layout(const Call& call, const InstructionSet& instructions) {
    return [&](int threads, Arena& arena) {
      return call.sums_in_double() ? Runner64(call, instructions, threads, arena).product_name()
                                   : Runner(call, instructions, threads, arena).product_name();
    };
  }

  static Needs FindNeeds(const Call& call, const InstructionSet& instructions, int cores) {
    const auto lay_out = Layout(call, instructions);
    Arena counter;
    return {WorkspaceFor(Runner::UsefulThreads(call), cores, lay_out), lay_out(1, counter)};
  }

  static bool Run(const char* name, const Call& call, const InstructionSet& instructions, Workspace workspace,
                  const ThreadPool& pool) {
    const auto lay_out = Layout(call, instructions);
    const int threads =
        ThreadsThatFit(std::clamp(pool.threads, 1, Runner::UsefulThreads(call)), workspace.bytes, lay_out);
    if (threads == 0)
      Require(false, "the workspace needs at least ", BytesFor(1, lay_out), " bytes, but has ", workspace.bytes);
    Team team(pool, threads, name);
    if (threads > 2) {
      std::vector<Memory> fresh{{workspace.data, BytesFor(threads, lay_out)}};
      for (const Operand* result : call.written()) fresh.push_back(*result);
      FaultIn(team, fresh);
    }
    Arena arena(workspace);
    const bool done = call.sums_in_double() ? Runner64(call, instructions, threads, arena).Run(team)
                                            : Runner(call, instructions, threads, arena).Run(team);
    if (done) team.Report();
    return done;
  }
};

}  // namespace jax_deform::cpu
