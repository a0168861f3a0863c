// The checked operands that every handler has: an image, offsets, a mask, and the gradients of those three.
#pragma once

#include "common/batch.h"
#include "common/geometry.h"

namespace jax_deform {

struct SamplingBuffers {
  // Only the CPU's plain convolution has no offset.
  Buffer x, offset, mask;     // (*batch, pixels, C), (*batch, *out, G, K, n) and optionally (*batch, *out, G, K)
  Buffer dx, doffset, dmask;  // all optional; x may be absent if dx alone is wanted
};

// This struct is trivially copyable, so that it can be a CUDA kernel's argument.
struct Sampling {
  Geometry geometry;
  int64_t images;
  int channels, groups;
  Operand x, dx;
  PerPixelOperand offset, mask, doffset, dmask;

  JD_HOST_DEVICE int group_width() const { return channels / groups; }
  JD_HOST_DEVICE int samples_per_pixel() const { return groups * geometry.taps; }
};

// How many leading axes of every buffer are batch axes.
size_t BatchRank(const Geometry& geometry, const Buffer& offset);

// Checks the buffers' shapes against each other. Each platform checks the dtypes for itself.
Sampling BindSampling(const Geometry& geometry, const Batch& batch, const SamplingBuffers& buffers);

// A gradient, if it is wanted, must have its operand's shape.
void RequireGradientOf(const Buffer& operand, const Buffer& gradient);

}  // namespace jax_deform
