#include "common/sampling.h"

namespace jax_deform {

size_t BatchRank(const Geometry& geometry, const Buffer& offset) {
  const size_t example_rank = geometry.rank + 3;
  offset.FromEnd(example_rank);
  return offset.dims.size() - example_rank;
}

void RequireGradientOf(const Buffer& operand, const Buffer& gradient) {
  Require(!gradient || (operand && operand.dims == gradient.dims), gradient.name, " must have the shape of ",
          operand.name, ", ", operand.dtype, " ", operand.dims, ", got ", gradient.dims);
}

Sampling BindSampling(const Geometry& geometry, const Batch& batch, const SamplingBuffers& buffers) {
  Require(buffers.x || (buffers.dx && !buffers.doffset && !buffers.dmask), "x is needed unless dx alone is wanted");
  if (buffers.x) RequireGradientOf(buffers.x, buffers.dx);
  RequireGradientOf(buffers.offset, buffers.doffset);
  RequireGradientOf(buffers.mask, buffers.dmask);

  const int64_t channels = (buffers.x ? buffers.x : buffers.dx).FromEnd(1);
  const int64_t groups = buffers.offset ? buffers.offset.FromEnd(3) : 1;
  Require(channels >= 1 && channels <= kMaxColumn / geometry.taps, "taps times channels must lie between 1 and ",
          kMaxColumn, ", got ", geometry.taps, " taps and ", channels, " channels");
  Require(groups >= 1 && channels % groups == 0, "the offset groups must divide the channels, got ", groups, " and ",
          channels);

  const Dims image{geometry.input_pixels, channels};
  const Dims offsets{groups, geometry.taps, geometry.rank}, masks{groups, geometry.taps};
  return {geometry,
          batch.size(),
          static_cast<int>(channels),
          static_cast<int>(groups),
          batch.Bind(buffers.x, image),
          batch.Bind(buffers.dx, image),
          batch.BindPerPixel(buffers.offset, geometry, offsets),
          batch.BindPerPixel(buffers.mask, geometry, masks),
          batch.BindPerPixel(buffers.doffset, geometry, offsets),
          batch.BindPerPixel(buffers.dmask, geometry, masks)};
}

}  // namespace jax_deform
