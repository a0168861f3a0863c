// Chooses the algorithms that run a call. Each result goes to the first algorithm that takes it and does not give up.
#include "cpu/chooser.h"

#include <array>

#include "cpu/runtime/tiling.h"

namespace jax_deform::cpu {

// Each is defined in its folder under algorithms/.
extern const Algorithm<Problem> kWinogradConvolution, kWinogradKernelGradient, kPlainForward, kPlainImageGradient,
    kPlainKernelGradient, kTiles, kBands, kSlabs, kCrowds;
extern const Algorithm<Pooling> kPoolByBoxes, kPoolByBins;

namespace {

// clang-format off
auto AlgorithmsFor(const Problem&) {
  return std::array{
      &kWinogradConvolution, &kWinogradKernelGradient,              // predictors with 3x3 windows
      &kPlainForward, &kPlainImageGradient, &kPlainKernelGradient,  // convolutions without offsets
      &kTiles,                                                      // every other forward pass
      &kBands, &kSlabs,                                             // every other backward pass
      &kCrowds};
}
// clang-format on

auto AlgorithmsFor(const Pooling&) { return std::array{&kPoolByBoxes, &kPoolByBins}; }

// Offers the results that are still wanted to each algorithm in turn, and returns those that are left at the end.
// attempt(algorithm, the call with only that algorithm's results) says whether the algorithm computed them.
template <class Call, class Attempt>
Results Offer(const Call& call, const InstructionSet& instructions, const Attempt& attempt) {
  Results left = call.empty() ? 0 : call.results();
  for (const Algorithm<Call>* algorithm : AlgorithmsFor(call)) {
    const Results offered = algorithm->role == Role::kPatches && !call.empty() ? call.results() : left;
    const Results taken = offered ? offered & algorithm->takes(call.Only(offered), instructions) : 0;
    if (taken && attempt(*algorithm, call.Only(taken))) left &= ~taken;
  }
  return left;
}

}  // namespace

template <class Call>
std::vector<Step> Plan(const Call& call, const InstructionSet& instructions) {
  std::vector<Step> steps;
  Offer(call, instructions, [&](const Algorithm<Call>& algorithm, const Call& narrowed) {
    steps.push_back({algorithm.name, algorithm.needs(narrowed, instructions, 1).product, narrowed.results()});
    return true;
  });
  return steps;
}

// A workspace also serves the algorithms that may take another's place, because that one gives up or because a program
// runs at a symbolic batch size.
template <class Call>
int64_t WorkspaceBytes(const Call& call, const InstructionSet& instructions, int cores) {
  int64_t bytes = 0;
  Offer(call, instructions, [&](const Algorithm<Call>& algorithm, const Call& narrowed) {
    bytes = std::max(bytes, algorithm.needs(narrowed, instructions, cores).workspace_bytes);
    return algorithm.role == Role::kComputes;
  });
  return bytes;
}

template <class Call>
void Run(const Call& call, const InstructionSet& instructions, Workspace workspace, const ThreadPool& pool) {
  if (call.empty()) {
    Team alone(pool, 1, "");
    for (const Operand* result : call.written()) Clear(alone, *result);
  }
  const Results left = Offer(call, instructions, [&](const Algorithm<Call>& algorithm, const Call& narrowed) {
    return algorithm.run(algorithm.name, narrowed, instructions, workspace, pool);
  });
  Require(!left, "no algorithm takes this call: ask for its plan before making it");
}

template std::vector<Step> Plan(const Problem&, const InstructionSet&);
template std::vector<Step> Plan(const Pooling&, const InstructionSet&);
template int64_t WorkspaceBytes(const Problem&, const InstructionSet&, int);
template int64_t WorkspaceBytes(const Pooling&, const InstructionSet&, int);
template void Run(const Problem&, const InstructionSet&, Workspace, const ThreadPool&);
template void Run(const Pooling&, const InstructionSet&, Workspace, const ThreadPool&);

}  // namespace jax_deform::cpu
