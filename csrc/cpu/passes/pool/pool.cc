#include "cpu/passes/pool/pool.h"

#include "cpu/passes/pool/bin_pass.h"
#include "cpu/passes/pool/box_pass.h"

namespace jax_deform::cpu {
namespace {

using namespace pool;

// Waking a thread costs about as much as pooling this many channels of one bin.
int UsefulThreads(const Pooling& p) {
  constexpr double kWorkPerThread = 1 << 15, kFootprintCost = 64;
  const double work = (p.channels + kFootprintCost * p.groups) * p.bins * p.images + p.dx.size() / kPixelsPerBin;
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, kMaxThreads));
}

// Lays the call's pass out in the arena, and calls body(pass).
template <class Body>
void WithPass(const Pooling& p, const InstructionSet& instructions, int threads, Arena& arena, const Body& body) {
  const auto with_sums = [&](auto zero) {
    using T = decltype(zero);
    p.channels_first ? body(BoxPass<T>(p, instructions, threads, arena))
                     : body(BinPass<T>(p, instructions, threads, arena));
  };
  p.float64 ? with_sums(0.0) : with_sums(0.0f);
}

auto Layout(const Pooling& p) {
  return [&](int threads, Arena& arena) { WithPass(p, BuiltInstructionSets().front(), threads, arena, [](auto&&) {}); };
}

}  // namespace

int64_t PoolWorkspace(const Pooling& p, int cores) { return WorkspaceFor(UsefulThreads(p), cores, Layout(p)); }

void Pool(const Pooling& p, const InstructionSet& instructions, Workspace workspace, const ThreadPool& pool) {
  const int threads = std::max(ThreadsThatFit(std::min(pool.threads, UsefulThreads(p)), workspace.bytes, Layout(p)), 1);
  Arena arena(workspace);
  Team team(pool, threads, PoolPassName(p));
  FaultIn(team, {p.y, p.dx});
  WithPass(p, instructions, threads, arena, [&](auto&& pass) { pass.Run(team); });
  team.Report();
}

}  // namespace jax_deform::cpu
