// One call of `gather` or of its backward pass, on checked buffers.
#pragma once

#include "common/sampling.h"

namespace jax_deform::cuda {

// The samples or their cotangent: (*shards, planes, *batch, *out, taps, plane_width). The channels are divided among
// the planes, so that each feature group's matrix is contiguous. With one tap, this holds the sums over the taps.
struct Columns : Operand {
  int planes, taps, plane_width;
  int64_t examples_per_shard;
};

struct BackwardOptions {
  bool reproducible;
  int64_t slabs;  // how many calls of this size would cover one image, if its rows are cut into slabs; otherwise 1
};

struct Gather : Sampling {
  Columns columns;        // the forward pass's result, or the backward pass's cotangent
  const int32_t* origin;  // on the device, or null: how far every window is moved along each axis, in input pixels

  // Only the backward pass has these. Its `doffset` and `dmask` have an element for every sample, even where the
  // operand is shared. `dx` has the dtype of sums, or else that of the cotangent.
  Operand dx_so_far;    // optional: `dx` includes it. The two may be one buffer.
  Operand columns_out;  // optional: gets the forward pass's columns. It may be the buffer of the cotangent.
  BackwardOptions options;

  // A window is the taps of one offset group at one output pixel.
  int64_t windows() const { return images * geometry.output_pixels * groups; }
  int64_t samples() const { return windows() * geometry.taps; }

  // A sample is a sum of parts, each of which reads two pixels an axis. A linear sample is one part.
  int parts() const { return geometry.ToTheRank(CeilDiv(geometry.support(), 2)); }

  // Kernels that number every part of a call give the part this many low bits, which spares linear samples a division.
  // A number whose part is `parts()` or more reads no pixel.
  int part_bits() const {
    int bits = 0;
    while (1 << bits < parts()) ++bits;
    return bits;
  }
};

// How many leading axes are shards, and the call's origin.
struct Placement {
  size_t shard_rank;
  const int32_t* origin;
};

struct BackwardBuffers : SamplingBuffers {
  Buffer cotangent, dx_so_far, columns;
};

// These throw std::invalid_argument if the buffers disagree.
Gather BindForward(const Geometry& geometry, const SamplingBuffers& buffers, const Buffer& columns,
                   Placement placement);
Gather BindBackward(const Geometry& geometry, const BackwardBuffers& buffers, Placement placement,
                    BackwardOptions options);

}  // namespace jax_deform::cuda
