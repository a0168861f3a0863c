#include "cpu/handlers.h"

#include "common/ffi_support.h"
#include "cpu/instruction_set.h"
#include "cpu/passes.h"

namespace jax_deform::cpu {
namespace {

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

ThreadPool Borrow(ffi::ThreadPool& pool) {
  return {static_cast<int>(pool.num_threads()), [&](std::function<void()> work) { pool.Schedule(std::move(work)); }};
}

Buffers Inputs(In x, In offset, In mask, In kernel, In bias) {
  Buffers buffers;
  buffers.sampling.x = ToBuffer("x", x);
  buffers.sampling.offset = ToBuffer("offset", offset);
  buffers.sampling.mask = ToBuffer("mask", mask);
  buffers.kernel = ToBuffer("kernel", kernel);
  buffers.bias = ToBuffer("bias", bias);
  return buffers;
}

ffi::Error HandleForward(ffi::ThreadPool pool, ffi::Dictionary attributes, In x, In offset, In mask, In kernel, In bias,
                         Out y, ffi::ResultBuffer<ffi::U8> workspace) {
  return Guarded([&] {
    Buffers buffers = Inputs(x, offset, mask, kernel, bias);
    buffers.y = ToBuffer("y", *y);
    Forward(ForwardProblem(ToGeometry(attributes), buffers), ChosenInstructionSet(), ToWorkspace(*workspace),
            Borrow(pool));
  });
}

ffi::Error HandleBackward(ffi::ThreadPool pool, ffi::Dictionary attributes, In x, In offset, In mask, In kernel,
                          In bias, In cotangent, Out dx, Out doffset, Out dmask, Out dkernel, Out dbias,
                          ffi::ResultBuffer<ffi::U8> workspace) {
  return Guarded([&] {
    Buffers buffers = Inputs(x, offset, mask, kernel, bias);
    buffers.y = ToBuffer("cotangent", cotangent);
    buffers.sampling.dx = ToBuffer("dx", *dx);
    buffers.sampling.doffset = ToBuffer("doffset", *doffset);
    buffers.sampling.dmask = ToBuffer("dmask", *dmask);
    buffers.dkernel = ToBuffer("dkernel", *dkernel);
    buffers.dbias = ToBuffer("dbias", *dbias);
    Backward(BackwardProblem(ToGeometry(attributes), buffers), ChosenInstructionSet(), ToWorkspace(*workspace),
             Borrow(pool));
  });
}

auto BindInputs() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attrs().Arg<In>().Arg<In>().Arg<In>().Arg<In>().Arg<In>();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDeformCpuForward, HandleForward, BindInputs().Ret<In>().Ret<ffi::Buffer<ffi::U8>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxDeformCpuBackward, HandleBackward,
    BindInputs().Arg<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<ffi::Buffer<ffi::U8>>());

}  // namespace jax_deform::cpu
