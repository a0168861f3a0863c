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

// Whether a call is a plain convolution if its one offset, which every window shares, turns out to be zero.
bool MayBePlain(const Problem& p) {
  const Geometry& g = p.geometry;
  const bool one_offset = p.offset.size() == int64_t{p.samples_per_pixel()} * g.rank;
  return one_offset && p.kernel && !p.mask && !p.doffset && g.level_count == 1 && g.slopes == 0 && !g.cubic;
}

bool OffsetIsZero(const Problem& p, const InstructionSet& instructions) {
  constexpr int64_t kRun = 256;
  double values[kRun];
  for (int64_t first = 0; first < p.offset.size(); first += kRun) {
    const int64_t count = std::min(kRun, p.offset.size() - first);
    Routines<double>{instructions}.sampling.read(p.offset.dtype, p.offset.At(first), count, values);
    if (std::count(values, values + count, 0.0) < count) return false;
  }
  return true;
}

// Offers the results that are still wanted to each pass in turn. attempt(pass, its part of the problem) says whether
// the pass computed them. Returns the results that are left.
template <class Attempt>
Results Offer(Problem p, bool plain, const InstructionSet& instructions, const Attempt& attempt) {
  p.plain = plain;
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
  Offer(p, MayBePlain(p), instructions, [&](const Pass& pass, const Problem& part) {
    steps.push_back({pass.name, pass.needs(part, instructions, 1).product, part.results()});
    return true;
  });
  return steps;
}

int64_t WorkspaceBytes(const Problem& p, const InstructionSet& instructions, int cores) {
  int64_t bytes = 0;
  for (int plain = 0; plain <= MayBePlain(p); ++plain) {
    // Bit i of `giving_up` says whether the i-th pass that is attempted gives up. This covers every such outcome.
    for (int giving_up = 0, outcomes = 1; giving_up < outcomes; ++giving_up) {
      int attempts = 0;
      Offer(p, plain, instructions, [&](const Pass& pass, const Problem& part) {
        bytes = std::max(bytes, pass.needs(part, instructions, cores).workspace_bytes);
        return !(giving_up >> attempts++ & 1);
      });
      outcomes = std::max(outcomes, 1 << attempts);
    }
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
  const bool plain = MayBePlain(p) && OffsetIsZero(p, instructions);
  const Results left = Offer(p, plain, instructions, [&](const Pass& pass, const Problem& part) {
    return pass.run(pass, part, instructions, workspace, pool);
  });
  if (left) {
    Require(false, "the workspace needs at least ", WorkspaceBytes(p, instructions, 1), " bytes, but has ",
            workspace.bytes);
  }
}

}  // namespace jax_deform::cpu
