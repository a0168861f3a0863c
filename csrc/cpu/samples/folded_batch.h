// Folds images that differ only in their samples, as under a `vmap` over positions, into one image with all the
// samples. Otherwise an algorithm's fixed cost for each image would outweigh the cost of that image's few samples.
#pragma once

#include "cpu/problem.h"

namespace jax_deform::cpu {

// The same call on the same buffers, with as many images as possible folded into the output's first axis.
Problem FoldBatch(const Problem& problem);

}  // namespace jax_deform::cpu
