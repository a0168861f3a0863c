// The CPU kernels' entry points for `conv` and `gather`, forward or backward.
#pragma once

#include <vector>

#include "cpu/pass.h"

namespace jax_deform::cpu {

struct Step {
  const char *pass, *product;
  Results results;
};

// The passes that run a call if none gives up. Reads no buffer.
std::vector<Step> Plan(const Problem& problem, const InstructionSet& instructions);

// Enough for any values in the buffers, and for as many threads as a machine with `cores` cores has. Reads no buffer.
int64_t WorkspaceBytes(const Problem& problem, const InstructionSet& instructions, int cores);

// Throws std::invalid_argument if the workspace cannot serve even one thread.
void Run(const Problem& problem, const InstructionSet& instructions, Workspace workspace, const ThreadPool& pool);

}  // namespace jax_deform::cpu
