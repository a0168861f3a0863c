// The FFI handlers. Both take the geometry as attributes, and an empty uint8 buffer for whatever is absent.
#pragma once

#include "xla/ffi/api/ffi.h"

namespace jax_deform::cpu {

// (x, offset, mask, kernel, bias) -> (y, workspace)
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxDeformCpuForward);

// (x, offset, mask, kernel, bias, cotangent) -> (dx, doffset, dmask, dkernel, dbias, workspace)
XLA_FFI_DECLARE_HANDLER_SYMBOL(JaxDeformCpuBackward);

}  // namespace jax_deform::cpu
