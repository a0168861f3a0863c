#include "cpu/handlers.h"

#include <sys/mman.h>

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

// From this size on, malloc maps each result afresh, and faulting it in by small pages takes a tenth of the call.
constexpr size_t kFreshlyMappedBytes = 32 << 20, kHugePageBytes = 2 << 20;

Buffer Result(const char* name, Out result) {
#ifdef MADV_HUGEPAGE
  if (result->size_bytes() >= kFreshlyMappedBytes) {
    const auto start = reinterpret_cast<uintptr_t>(result->untyped_data());
    const uintptr_t first = RoundUp<uintptr_t>(start, kHugePageBytes);
    const size_t bytes = (start + result->size_bytes() - first) / kHugePageBytes * kHugePageBytes;
    madvise(reinterpret_cast<void*>(first), bytes, MADV_HUGEPAGE);  // Only a hint, so a refusal is no error.
  }
#endif
  return ToBuffer(name, *result);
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
    buffers.y = Result("y", y);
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
    buffers.sampling.dx = Result("dx", dx);
    buffers.sampling.doffset = Result("doffset", doffset);
    buffers.sampling.dmask = Result("dmask", dmask);
    buffers.dkernel = Result("dkernel", dkernel);
    buffers.dbias = Result("dbias", dbias);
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
