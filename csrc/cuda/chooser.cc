// Which pass runs a call. The first rule that holds decides. docs/maintainers/cuda-kernels.md gives the reasons.
#include "cuda/passes.h"

namespace jax_deform::cuda {
namespace {

// A prototype of both backward passes was timed on an H200. In half precision, sorting won on groups of 64 channels or
// more and lost on groups of 8. In float32, atomics were level or better everywhere.
bool HasWideHalfPrecisionGroups(const Gather& gather) {
  return SizeOf(gather.columns.dtype) == 2 && gather.group_width() >= 64;
}

// Atomics on one pixel queue up, and the sorted pass adds partial sums side by side. Shapes show only the average over
// the pixels; the atomic pass looks for single crowded ones itself.
bool HasCrowdedPixels(const Gather& gather) {
  constexpr int64_t kSamplesPerPixel = 1024;
  const int64_t pixels = gather.dx.examples * gather.geometry.input_pixels;
  return gather.samples() / gather.groups / kSamplesPerPixel >= CeilDiv(pixels, gather.options.slabs);
}

// Atomics have no fixed order, and cannot round dx.
bool MustSort(const Gather& gather) {
  return gather.options.reproducible || gather.dx.dtype != Accumulation(gather.dx.dtype);
}

}  // namespace

Pass ChooseForward(const Gather& gather) { return GeneralForward(gather); }

Pass PreferredBackward(const Gather& gather) {
  if (!gather.dx || gather.samples() == 0) return AtomicBackward(gather);  // It has nothing to add.
  if (MustSort(gather)) return SortedBackward(gather);
  if (!CanSortOneImage(gather)) return AtomicBackward(gather);
  if (HasWideHalfPrecisionGroups(gather) || HasCrowdedPixels(gather)) return SortedBackward(gather);
  return AtomicBackward(gather);
}

Pass ChooseBackward(const Gather& gather, int64_t workspace_bytes) {
  const Pass preferred = PreferredBackward(gather);
  const bool fits = !preferred.is_too_large && preferred.workspace.Bytes(gather) <= workspace_bytes;
  return fits || MustSort(gather) ? preferred : AtomicBackward(gather);
}

}  // namespace jax_deform::cuda
