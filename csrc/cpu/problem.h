// One call of the CPU kernels, with checked buffers. With a kernel the call is a convolution. Without a kernel it is
// `gather`, which sums each window's samples. A convolution's columns are its samples before the kernel multiplies
// them: a row of taps times channels numbers for each output pixel.
#pragma once

#include "common/sampling.h"

namespace jax_deform::cpu {

// How exact the caller needs the results to be.
struct Options {
  bool may_round_samples;  // Samples of bfloat16 data may be rounded to bfloat16 before the kernel multiplies them.
  bool may_approximate;    // The result is a layer's offsets, whose last few digits do not matter.
  // This backward pass is the forward pass of an adjoint, such as `splat`. So an image must get the same bits alone as
  // in any batch.
  bool ignores_batch;
};

template <class Get>
Options ReadOptions(const Get& get) {
  return {get("may_round_samples"), get("may_approximate"), get("ignores_batch")};
}

// A set of a call's results, with a bit for each. A name that starts with d is the gradient of that operand.
using Results = unsigned;
constexpr Results kY = 1, kDx = 2, kDoffset = 4, kDmask = 8, kDkernel = 16, kDbias = 32;
constexpr Results kGradients = kDx | kDoffset | kDmask | kDkernel | kDbias;
inline constexpr const char* kResultNames[] = {"y", "dx", "doffset", "dmask", "dkernel", "dbias"};

struct Sizes {
  bool float64;
  bool bfloat16_products;  // whether all the data is bfloat16, and the samples may be rounded to bfloat16 too
  int rank, taps, channels, groups;
  int features, feature_groups;  // feature_groups is 0 for `gather`
  int64_t pixels;                // how many output pixels the whole batch has

  bool has_kernel() const { return feature_groups > 0; }
  bool depthwise() const { return feature_groups == channels && features == channels; }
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
  int64_t run_length;  // how many consecutive images share a kernel
  Operand kernel, bias, y, dkernel, dbias;
  Options options;
  bool forward;  // Otherwise `y` is the cotangent.

  // A plain convolution has no offset and no mask, so each tap reads the one pixel under it.
  bool plain() const { return !offset; }
  int64_t run_pixels() const { return run_length * geometry.output_pixels; }

  // The rest is what chooser.h needs of a call.
  bool empty() const { return sizes.pixels == 0; }
  bool sums_in_double() const { return sizes.float64; }
  std::vector<const Operand*> written() const { return {forward ? &y : &dx, &doffset, &dmask, &dkernel, &dbias}; }
  Results results() const;
  // The same call with fewer gradients.
  Problem Only(Results results) const;
};

// These throw std::invalid_argument unless the buffers fit each other and the geometry.
Problem ForwardProblem(const Geometry& geometry, const Buffers& buffers, Options options);
Problem BackwardProblem(const Geometry& geometry, const Buffers& buffers, Options options);

}  // namespace jax_deform::cpu
