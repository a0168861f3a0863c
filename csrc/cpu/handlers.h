// The FFI handlers. All take the geometry as attributes, and an empty uint8 buffer for whatever is absent.
#pragma once

#include "cpu/runtime/team.h"
#include "xla/ffi/api/ffi.h"

namespace jax_deform::cpu {

// For tests and benchmarks. After this call, handlers divide their work as for `threads` threads, but run and time
// every task on the calling thread. A `threads` of 0 gives them XLA's pool again. Returns the timings since the last
// call.
std::vector<TeamRecord> Observe(int threads);

// (x, offset, mask, kernel, bias) -> (y, workspace)
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxDeformCpuForward);

// (x, offset, mask, kernel, bias, cotangent) -> (dx, doffset, dmask, dkernel, dbias, workspace)
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxDeformCpuBackward);

// (x, offset, mask, grid, cotangent) -> (y, dx, doffset, dmask, workspace), with the attributes of the pooling too.
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxDeformCpuPool);

}  // namespace jax_deform::cpu
