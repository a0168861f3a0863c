// The backward pass as one visit, which adds to dx with atomics.
#include "cuda/crowds.h"
#include "cuda/launch.h"
#include "cuda/passes.h"
#include "cuda/visit.h"

namespace jax_deform::cuda {
namespace {

// `dx_so_far` is the buffer of dx, except after XLA's partitioner, which drops the alias. A plan has no addresses, and
// so counts no copy.
bool MustStartDx(const Gather& gather) {
  return gather.dx.size() > 0 && (!gather.dx_so_far || gather.dx_so_far.data != gather.dx.data);
}

void StartDx(Stream stream, const Gather& gather) {
  const size_t bytes = gather.dx.size() * SizeOf(gather.dx.dtype);
  if (gather.dx_so_far) {
    Check(cudaMemcpyAsync(gather.dx.data, gather.dx_so_far.data, bytes, cudaMemcpyDeviceToDevice, stream),
          "cudaMemcpyAsync");
  } else {
    Check(cudaMemsetAsync(gather.dx.data, 0, bytes, stream), "cudaMemsetAsync");
  }
}

void Queue(Stream stream, const Gather& gather, Workspace workspace) {
  const Crowds crowds = QueueFindCrowds(stream, gather, workspace);
  if (MustStartDx(gather)) StartDx(stream, gather);
  QueueVisit(stream, gather, static_cast<bool>(gather.dx), crowds);
  QueueAddCrowds(stream, gather, crowds);
}

}  // namespace

Pass AtomicBackward(const Gather& gather) {
  const int64_t launches =
      CrowdsLaunches(gather) + MustStartDx(gather) + VisitLaunches(gather, static_cast<bool>(gather.dx));
  return {"atomic", Queue, launches, CrowdsWorkspace(gather)};
}

}  // namespace jax_deform::cuda
