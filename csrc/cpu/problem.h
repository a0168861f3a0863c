// One call of the CPU kernels, checked. With a kernel it is `conv`; without, `gather`, which sums the taps.
#pragma once

#include "common/sampling.h"

namespace jax_deform::cpu {

// All that the size of the workspace depends on.
struct Sizes {
  bool float64;
  int rank, taps, channels, groups;
  int features, feature_groups;  // feature_groups is 0 for `gather`
  int64_t images, pixels;        // in the whole batch; the pixels are the output's
  int64_t unshared_dx_size;      // of one image; 0 if dx is not wanted, or if images share it
  bool half_dx;

  bool has_kernel() const { return feature_groups > 0; }
  int column_size() const { return taps * channels; }
  int samples_per_pixel() const { return groups * taps; }
};

struct Buffers {
  SamplingBuffers sampling;
  Buffer kernel, bias;    // optional: (*batch, K, C / F, O) and (*batch, O)
  Buffer y;               // (*batch, *out, O): the forward pass's result, or the backward pass's cotangent
  Buffer dkernel, dbias;  // optional
};

struct Problem : Sampling {
  Sizes sizes;
  int64_t run_length;  // consecutive images that share a kernel
  Operand kernel, bias, y, dkernel, dbias;
};

// These throw std::invalid_argument unless the buffers fit each other and the geometry.
Problem ForwardProblem(const Geometry& geometry, const Buffers& buffers);
Problem BackwardProblem(const Geometry& geometry, const Buffers& buffers);

}  // namespace jax_deform::cpu
