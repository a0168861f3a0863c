// The ways to run a call, and the choice among them. Each has a file of its own, which says both what it needs and how
// to queue it, so that Python can learn the first from shapes alone.
#pragma once

#include <cstdint>

#include "cuda/gather.h"
#include "cuda/stream.h"

namespace jax_deform::cuda {

// It is linear, so that it also bounds a slab of the call, or a batch of symbolic size.
struct WorkspaceSize {
  int64_t fixed = 0;
  int64_t per_example = 0;  // for each example of dx
  int64_t per_image = 0;    // for each image of the batch. A slab of an image's rows needs about as much as the image.
  int64_t per_pixel = 0;    // for each output pixel of each image

  int64_t Bytes(const Gather& gather) const {
    return fixed + per_example * gather.dx.examples +
           (per_image + per_pixel * gather.geometry.output_pixels) * gather.images;
  }
};

struct Pass {
  const char* name;
  void (*queue)(Stream, const Gather&, Workspace);
  int64_t launches;  // with memsets, and those that CUB makes
  WorkspaceSize workspace = {};
  bool can_round_dx = false;  // whether dx may have the cotangent's dtype, and not only that of sums
  bool is_too_large = false;  // whether the call is past this pass's limits
};

Pass GeneralForward(const Gather& gather);
Pass AtomicBackward(const Gather& gather);
Pass SortedBackward(const Gather& gather);

// Slabs can bring a call within the sorted pass's other limits, but they cannot cut the image of dx.
bool CanSortOneImage(const Gather& gather);

Pass ChooseForward(const Gather& gather);
Pass ChooseBackward(const Gather& gather, int64_t workspace_bytes);

// The choice if neither memory nor size mattered. Python sizes the slabs of the call by this pass's workspace.
Pass PreferredBackward(const Gather& gather);

}  // namespace jax_deform::cuda
