// Checks the buffers and queues the kernels. Nothing here synchronises, allocates on the device or keeps state, so XLA
// may record a call in a CUDA graph.
#include "cuda/handlers.h"

#include "common/ffi_support.h"
#include "cuda/gather.h"

namespace jax_deform::cuda {
namespace {

using Input = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;
using Scratch = ffi::ResultBuffer<ffi::U8>;

// An origin is int32 (*shards, n), the same for every shard, or else uint8 (*shards, 0).
const int32_t* BindOrigin(const Input& origin, const Geometry& geometry) {
  const Dims dims(origin.dimensions().begin(), origin.dimensions().end());
  const bool absent = origin.element_type() == ffi::U8;
  Require(!dims.empty() && (absent || origin.element_type() == ffi::S32) && dims.back() == (absent ? 0 : geometry.rank),
          "origin must be int32 (*shards, ", geometry.rank, ") or uint8 (*shards, 0), got the shape ", dims);
  return origin.element_count() == 0 ? nullptr : static_cast<const int32_t*>(origin.untyped_data());
}

// `plane` is the buffer without its axis of planes.
Columns BindColumns(const Sampling& sampling, const Batch& batch, const Buffer& plane, int64_t planes,
                    size_t shard_rank) {
  const Geometry& geometry = sampling.geometry;
  const int64_t taps = plane.FromEnd(2), width = plane.FromEnd(1);
  Require(taps == 1 || taps == geometry.taps, plane.name, " must have 1 or ", geometry.taps, " taps, got ", taps);
  Require(planes >= 1 && sampling.channels % planes == 0 && width == sampling.channels / planes, plane.name,
          " must hold ", sampling.channels, " channels, got ", planes, " planes of ", width);
  Dims example(geometry.output_shape, geometry.output_shape + geometry.rank);
  example.insert(example.end(), {taps, width});

  Columns columns{batch.Bind(plane, example), static_cast<int>(planes), static_cast<int>(taps), static_cast<int>(width),
                  0};
  columns.examples_per_shard = columns.examples;
  for (size_t axis = 0; axis < shard_rank && columns.examples > 0; ++axis) {
    columns.examples_per_shard /= plane.dims[axis];
  }
  return columns;
}

PerPixelOperand BindPerSample(const Gather& gather, const Batch& batch, const Buffer& gradient, const Dims& point) {
  const PerPixelOperand operand = batch.BindPerPixel(gradient, gather.geometry, point);
  Require(!operand.shared, gradient.name, " must have an element for every sample, got ", gradient.dims);
  return operand;
}

Gather BindGather(const ffi::Dictionary& attributes, const SamplingBuffers& buffers, const Input& origin,
                  Buffer plane) {
  const Geometry geometry = ToGeometry(attributes);
  const int32_t* const moved = BindOrigin(origin, geometry);
  const size_t batch_rank = BatchRank(geometry, buffers.offset), shard_rank = origin.dimensions().size() - 1;
  Require(shard_rank <= batch_rank, "origin must have at most ", batch_rank, " shard axes, got ", shard_rank);
  Require(plane && plane.dims.size() == batch_rank + geometry.rank + 3, plane.name,
          " must be (*shards, planes, *batch, *out, taps, width), got ", plane.dtype, " ", plane.dims);
  const int64_t planes = plane.dims[shard_rank];
  plane.dims.erase(plane.dims.begin() + shard_rank);

  const auto& [x, offset, mask, dx, doffset, dmask] = buffers;
  Require(!x || x.dtype == plane.dtype, plane.name, " must have the dtype of x, ", x.dtype, ", got ", plane.dtype);
  Require(!dx || dx.dtype == Accumulation(plane.dtype), "dx must be ", Accumulation(plane.dtype), ", got ", dx.dtype);
  Require(x || !(doffset || dmask), "x is needed for the gradients of offset and mask");

  const Batch batch(batch_rank, {&x, &offset, &mask, &dx, &plane});
  const Sampling sampling = BindSampling(geometry, batch, {x, offset, mask, dx, {}, {}});
  Gather gather{sampling, BindColumns(sampling, batch, plane, planes, shard_rank), moved};
  gather.doffset = BindPerSample(gather, batch, doffset, {gather.groups, geometry.taps, geometry.rank});
  gather.dmask = BindPerSample(gather, batch, dmask, {gather.groups, geometry.taps});
  Require(gather.images * geometry.output_pixels <= INT64_MAX / 2 / kMaxColumn, "the batch has too many samples");
  return gather;
}

ffi::Error Forward(Stream stream, Input x, Input offset, Input mask, Input origin, Output columns, Scratch,
                   ffi::Dictionary attributes) {
  return Guarded([&] {
    const SamplingBuffers buffers{ToBuffer("x", x), ToBuffer("offset", offset), ToBuffer("mask", mask), {}, {}, {}};
    const Gather gather = BindGather(attributes, buffers, origin, ToBuffer("columns", *columns));
    Require(gather.columns.examples == gather.images, "columns must have the whole batch of ", gather.images,
            " images, got ", gather.columns.examples);
    WriteSamples(stream, gather);
  });
}

ffi::Error Backward(Stream stream, Input x, Input offset, Input mask, Input origin, Input cotangent, Input dx_so_far,
                    Output dx, Output doffset, Output dmask, Scratch workspace, ffi::Dictionary attributes) {
  return Guarded([&] {
    const SamplingBuffers buffers{ToBuffer("x", x),    ToBuffer("offset", offset),    ToBuffer("mask", mask),
                                  ToBuffer("dx", *dx), ToBuffer("doffset", *doffset), ToBuffer("dmask", *dmask)};
    const Gather gather = BindGather(attributes, buffers, origin, ToBuffer("cotangent", cotangent));
    const bool reproducible = Attribute<bool>(attributes, "reproducible");
    const Buffer so_far = ToBuffer("dx_so_far", dx_so_far);
    Require(!so_far || (so_far.dtype == buffers.dx.dtype && so_far.dims == buffers.dx.dims),
            "dx_so_far must have the dtype and shape of dx");
    if (gather.dx) StartImageGradient(stream, gather, so_far);
    if (gather.dx && reproducible) ScatterInSortedOrder(stream, gather, ToWorkspace(*workspace));
    if (gather.dx && !reproducible) ScatterWithAtomics(stream, gather);
    if (gather.doffset || gather.dmask) WriteOffsetAndMaskGradients(stream, gather);
  });
}

// The stream, x, offset, mask and origin.
auto BindInputs() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>().Arg<Input>().Arg<Input>().Arg<Input>().Arg<Input>();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_deform_cuda_gather_forward, Forward,
                              BindInputs().Ret<ffi::AnyBuffer>().Ret<ffi::Buffer<ffi::U8>>().Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_deform_cuda_gather_backward, Backward,
                              BindInputs()
                                  .Arg<Input>()
                                  .Arg<Input>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::Buffer<ffi::U8>>()
                                  .Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_deform::cuda
