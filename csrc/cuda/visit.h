// The backward visit: reads each sample's cotangent and corners once, for whichever results the call wants.
#pragma once

#include "cuda/crowds.h"
#include "cuda/gather.h"
#include "cuda/stream.h"

namespace jax_deform::cuda {

// Writes `doffset`, `dmask` and `columns_out`, and if `scatter`, adds to `dx` and `crowds` with atomics. The columns
// may overwrite the cotangent, so a pass must queue this after all else that reads the cotangent.
void QueueVisit(Stream stream, const Gather& gather, bool scatter, const Crowds& crowds = {});
int64_t VisitLaunches(const Gather& gather, bool scatter);

}  // namespace jax_deform::cuda
