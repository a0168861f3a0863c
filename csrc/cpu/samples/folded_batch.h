// Images that differ only in their samples, as under a `vmap` over positions, become one image with all the samples.
// The passes' cost for each image would otherwise outweigh that of its few samples.
#pragma once

#include "cpu/problem.h"

namespace jax_deform::cpu {

// The same call on the same buffers, with as many images as possible folded into the output's first axis.
Problem FoldBatch(const Problem& problem);

}  // namespace jax_deform::cpu
