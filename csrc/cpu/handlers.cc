#include "cpu/handlers.h"

#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>

#include "common/ffi_support.h"
#include "cpu/chooser.h"
#include "cpu/runtime/pages.h"

namespace jax_deform::cpu {
namespace {

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

std::atomic<int> observed_threads{0};
std::mutex records_mutex;
std::vector<TeamRecord> records;

void Record(TeamRecord record) {
  const std::lock_guard lock(records_mutex);
  records.push_back(std::move(record));
}

ThreadPool Borrow(ffi::ThreadPool& pool) {
  if (const int threads = observed_threads) return {threads, nullptr, Record};
  return {static_cast<int>(pool.num_threads()), [&](std::function<void()> work) { pool.Schedule(std::move(work)); }};
}

Buffer Result(const char* name, Out result) {
  PreferHugePages(Memory(result->untyped_data(), result->size_bytes()));
  return ToBuffer(name, *result);
}

Workspace Scratch(ffi::ResultBuffer<ffi::U8> workspace) {
  PreferHugePages(Memory(workspace->untyped_data(), workspace->size_bytes()));
  return ToWorkspace(*workspace);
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

Options ToOptions(const ffi::Dictionary& attributes) {
  return ReadOptions([&](const char* name) { return Attribute<bool>(attributes, name); });
}

ffi::Error HandleForward(ffi::ThreadPool pool, ffi::Dictionary attributes, In x, In offset, In mask, In kernel, In bias,
                         Out y, ffi::ResultBuffer<ffi::U8> workspace) {
  return Guarded([&] {
    Buffers buffers = Inputs(x, offset, mask, kernel, bias);
    buffers.y = Result("y", y);
    Run(ForwardProblem(ToGeometry(attributes), buffers, ToOptions(attributes)), ChosenInstructionSet(),
        Scratch(workspace), Borrow(pool));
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
    Run(BackwardProblem(ToGeometry(attributes), buffers, ToOptions(attributes)), ChosenInstructionSet(),
        Scratch(workspace), Borrow(pool));
  });
}

// `earlier` may be another call's y (see kOtherCall). XLA makes it the same memory as y, except in a sharded program.
ffi::Error HandlePool(ffi::ThreadPool pool, ffi::Dictionary attributes, In x, In offset, In mask, In grid, In cotangent,
                      In earlier, Out y, Out dx, Out doffset, Out dmask, ffi::ResultBuffer<ffi::U8> workspace) {
  return Guarded([&] {
    const PoolBuffers buffers{ToBuffer("x", x),       ToBuffer("offset", offset),       ToBuffer("mask", mask),
                              ToBuffer("grid", grid), ToBuffer("cotangent", cotangent), Result("y", y),
                              Result("dx", dx),       Result("doffset", doffset),       Result("dmask", dmask)};
    if (earlier.size_bytes() > 0 && earlier.size_bytes() == y->size_bytes() &&
        earlier.untyped_data() != y->untyped_data())
      std::memcpy(y->untyped_data(), earlier.untyped_data(), y->size_bytes());
    const auto pooling = ReadPoolAttributes([&](const char* name) { return ToDims(attributes, name); });
    Run(BindPooling(ToGeometry(attributes), pooling, buffers), ChosenInstructionSet(), ToWorkspace(*workspace),
        Borrow(pool));
  });
}

auto BindInputs() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attrs().Arg<In>().Arg<In>().Arg<In>().Arg<In>().Arg<In>();
}

}  // namespace

std::vector<TeamRecord> Observe(int threads) {
  observed_threads = threads;
  const std::lock_guard lock(records_mutex);
  return std::exchange(records, {});
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDeformCpuForward, HandleForward, BindInputs().Ret<In>().Ret<ffi::Buffer<ffi::U8>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxDeformCpuBackward, HandleBackward,
    BindInputs().Arg<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<ffi::Buffer<ffi::U8>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxDeformCpuPool, HandlePool,
    BindInputs().Arg<In>().Ret<In>().Ret<In>().Ret<In>().Ret<In>().Ret<ffi::Buffer<ffi::U8>>());

}  // namespace jax_deform::cpu
