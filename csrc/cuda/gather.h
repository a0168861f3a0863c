// One call of `gather` on checked buffers, and the functions that queue its kernels.
#pragma once

#include "common/sampling.h"
#include "cuda/launch.h"

namespace jax_deform::cuda {

// The samples or their cotangent: (*shards, planes, *batch, *out, taps, plane_width). The channels are divided among
// the planes, so that each feature group's matrix is contiguous. With one tap, this holds the sums over the taps.
struct Columns : Operand {
  int planes, taps, plane_width;
  int64_t examples_per_shard;

  // An element lies at Row + Channel.
  JD_HOST_DEVICE int64_t Row(int64_t image, int pixel, int tap) const {
    const int64_t example = Example(image), shard = example / examples_per_shard;
    const int64_t row = int64_t{pixel} * taps + (taps == 1 ? 0 : tap);
    return (example + shard * (planes - 1) * examples_per_shard) * example_size + row * plane_width;
  }

  JD_HOST_DEVICE int64_t Channel(int channel) const {
    if (planes == 1) return channel;
    return channel / plane_width * examples_per_shard * example_size + channel % plane_width;
  }
};

// `doffset` and `dmask` have an element for every sample, even where the operand is shared. `dx` has the dtype of sums.
struct Gather : Sampling {
  Columns columns;
  const int32_t* origin;  // on the device, or null: how far every window is moved along each axis, in input pixels

  JD_HOST_DEVICE int64_t samples() const { return images * geometry.output_pixels * samples_per_pixel(); }
};

void WriteSamples(Stream stream, const Gather& gather);
void WriteOffsetAndMaskGradients(Stream stream, const Gather& gather);

// Sets `dx` to `so_far`, or to zero if that is absent.
void StartImageGradient(Stream stream, const Gather& gather, const Buffer& so_far);

// Two ways to add to `dx`. The second gives the same bits on every run.
void ScatterWithAtomics(Stream stream, const Gather& gather);
void ScatterInSortedOrder(Stream stream, const Gather& gather, Workspace workspace);

}  // namespace jax_deform::cuda
