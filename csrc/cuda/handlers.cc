// Checks the buffers and queues the kernels. Nothing here synchronises, allocates on the device or keeps state, so XLA
// may record a call in a CUDA graph.
#include "cuda/handlers.h"

#include "common/ffi_support.h"
#include "cuda/passes.h"

namespace jax_deform::cuda {
namespace {

using Input = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;
using Scratch = ffi::ResultBuffer<ffi::U8>;

// An origin is int32 (*shards, n), the same for every shard, or else uint8 (*shards, 0).
Placement BindOrigin(const Input& origin, const Geometry& geometry) {
  const Dims dims(origin.dimensions().begin(), origin.dimensions().end());
  const bool absent = origin.element_type() == ffi::U8;
  Require(!dims.empty() && (absent || origin.element_type() == ffi::S32) && dims.back() == (absent ? 0 : geometry.rank),
          "origin must be int32 (*shards, ", geometry.rank, ") or uint8 (*shards, 0), got the shape ", dims);
  return {dims.size() - 1, origin.element_count() == 0 ? nullptr : static_cast<const int32_t*>(origin.untyped_data())};
}

ffi::Error Forward(Stream stream, Input x, Input offset, Input mask, Input origin, Output columns, Scratch scratch,
                   ffi::Dictionary attributes) {
  return Guarded([&] {
    const Geometry geometry = ToGeometry(attributes);
    const SamplingBuffers buffers{ToBuffer("x", x), ToBuffer("offset", offset), ToBuffer("mask", mask), {}, {}, {}};
    const Gather gather = BindForward(geometry, buffers, ToBuffer("columns", *columns), BindOrigin(origin, geometry));
    ChooseForward(gather).queue(stream, gather, ToWorkspace(*scratch));
  });
}

ffi::Error Backward(Stream stream, Input x, Input offset, Input mask, Input origin, Input cotangent, Input dx_so_far,
                    Output dx, Output doffset, Output dmask, Output columns, Scratch scratch,
                    ffi::Dictionary attributes) {
  return Guarded([&] {
    const Geometry geometry = ToGeometry(attributes);
    const BackwardBuffers buffers{{ToBuffer("x", x), ToBuffer("offset", offset), ToBuffer("mask", mask),
                                   ToBuffer("dx", *dx), ToBuffer("doffset", *doffset), ToBuffer("dmask", *dmask)},
                                  ToBuffer("cotangent", cotangent),
                                  ToBuffer("dx_so_far", dx_so_far),
                                  ToBuffer("columns", *columns)};
    const BackwardOptions options{Attribute<bool>(attributes, "reproducible"), Attribute<int64_t>(attributes, "slabs")};
    const Gather gather = BindBackward(geometry, buffers, BindOrigin(origin, geometry), options);
    const Workspace workspace = ToWorkspace(*scratch);
    ChooseBackward(gather, workspace.bytes).queue(stream, gather, workspace);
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
                                  .Ret<ffi::AnyBuffer>()
                                  .Ret<ffi::Buffer<ffi::U8>>()
                                  .Attrs(),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_deform::cuda
