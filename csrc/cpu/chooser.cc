// Which passes run a call. Each result goes to the first pass in kPasses that takes it and does not give up.
#include "cpu/chooser.h"

#include "cpu/runtime/tiling.h"

namespace jax_deform::cpu {

// Each is defined in its folder under passes/.
extern const Pass kWinogradConvolution, kWinogradKernelGradient, kPlainForward, kPlainImageGradient,
    kPlainKernelGradient, kPlanesForward, kPlanesBackward, kGeneralForward, kGeneralBackward, kCrowds;

namespace {

// clang-format off
constexpr const Pass* kPasses[] = {
    &kWinogradConvolution, &kWinogradKernelGradient,              // predictors with 3x3 windows
    &kPlainForward, &kPlainImageGradient, &kPlainKernelGradient,  // convolutions without offsets
    &kPlanesForward, &kPlanesBackward,                            // narrow groups of finite values
    &kGeneralForward, &kGeneralBackward,                          // everything, and they never give up
};
// clang-format on

// Offers the results that are still wanted to each pass in turn. attempt(pass, its part of the problem) says whether
// the pass computed them. Returns the results that are left.
template <class Attempt>
Results Offer(const Problem& p, const InstructionSet& instructions, const Attempt& attempt) {
  Results left = p.sizes.pixels > 0 ? p.results() : 0;
  for (const Pass* pass : kPasses) {
    if (!left) break;
    const Results taken = left & pass->takes(p.Only(left), instructions);
    if (taken && attempt(*pass, p.Only(taken))) left &= ~taken;
  }
  // This one comes last because it mends dx, whichever pass made that.
  if (!left && kCrowds.takes(p, instructions) && !attempt(kCrowds, p.Only(kDx))) left = kDx;
  return left;
}

}  // namespace

std::vector<Step> Plan(const Problem& p, const InstructionSet& instructions) {
  std::vector<Step> steps;
  Offer(p, instructions, [&](const Pass& pass, const Problem& part) {
    steps.push_back({pass.name, pass.needs(part, instructions, 1).product, part.results()});
    return true;
  });
  return steps;
}

int64_t WorkspaceBytes(const Problem& p, const InstructionSet& instructions, int cores) {
  int64_t bytes = 0;
  // Bit i of `giving_up` says whether the i-th pass that is attempted gives up. This covers every such outcome.
  for (int giving_up = 0, outcomes = 1; giving_up < outcomes; ++giving_up) {
    int attempts = 0;
    Offer(p, instructions, [&](const Pass& pass, const Problem& part) {
      bytes = std::max(bytes, pass.needs(part, instructions, cores).workspace_bytes);
      return !(giving_up >> attempts++ & 1);
    });
    outcomes = std::max(outcomes, 1 << attempts);
  }
  return bytes;
}

void Run(const Problem& p, const InstructionSet& instructions, Workspace workspace, const ThreadPool& pool) {
  if (p.sizes.pixels == 0) {
    Team alone(pool, 1, "");
    for (const Operand* gradient :
         std::initializer_list<const Operand*>{&p.dx, &p.doffset, &p.dmask, &p.dkernel, &p.dbias})
      Clear(alone, *gradient);
    return;
  }
  const Results left = Offer(p, instructions, [&](const Pass& pass, const Problem& part) {
    return pass.run(pass, part, instructions, workspace, pool);
  });
  if (left) {
    Require(false, "the workspace needs at least ", WorkspaceBytes(p, instructions, 1), " bytes, but has ",
            workspace.bytes);
  }
}

}  // namespace jax_deform::cpu
