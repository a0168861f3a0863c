// The CPU kernels' entry points. `Call` is Problem or Pooling.
#pragma once

#include <vector>

#include "cpu/algorithm.h"
#include "cpu/pooling.h"

namespace jax_deform::cpu {

struct Step {
  const char *algorithm, *product;
  Results results;
};

// The algorithms that run a call if none gives up. The list is empty if no algorithm takes the call. Reads no buffer.
template <class Call>
std::vector<Step> Plan(const Call& call, const InstructionSet& instructions);

// Enough for any values in the buffers, and for as many threads as a machine with `cores` cores has. Reads no buffer.
template <class Call>
int64_t WorkspaceBytes(const Call& call, const InstructionSet& instructions, int cores);

// Throws std::invalid_argument if no algorithm takes the call, or if the workspace cannot serve even one thread.
template <class Call>
void Run(const Call& call, const InstructionSet& instructions, Workspace workspace, const ThreadPool& pool);

}  // namespace jax_deform::cpu
