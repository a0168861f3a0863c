// One call of the CPU kernels, checked. With a kernel it is `conv`; without, `gather`, which sums the taps.
#pragma once

#include "common/sampling.h"

namespace jax_deform::cpu {

// What a call's attributes allow, beside the geometry.
struct Options {
  bool round_samples;  // bfloat16 products on bfloat16 data
  bool predictor;      // The result is offsets in pixels, whose last few digits do not matter.
};

template <class Get>
Options ReadOptions(const Get& get) {
  return {get("round_samples"), get("predictor")};
}

// A set of a call's results.
using Results = unsigned;
constexpr Results kY = 1, kDx = 2, kDoffset = 4, kDmask = 8, kDkernel = 16, kDbias = 32;
constexpr Results kGradients = kDx | kDoffset | kDmask | kDkernel | kDbias;
inline constexpr const char* kResultNames[] = {"y", "dx", "doffset", "dmask", "dkernel", "dbias"};

struct Sizes {
  bool float64;
  bool bfloat16_products;  // whether samples may be rounded to bfloat16, which the other factors already are
  int rank, slopes, taps, channels, groups;
  int features, feature_groups;  // feature_groups is 0 for `gather`
  int64_t pixels;                // the output's, in the whole batch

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
  int64_t run_length;  // consecutive images that share a kernel
  Operand kernel, bias, y, dkernel, dbias;
  Options options;
  bool forward;  // Otherwise `y` is the cotangent.

  // A plain convolution has no offset and no mask, so each tap reads the one pixel under it.
  bool plain() const { return !offset; }
  int64_t run_pixels() const { return run_length * geometry.output_pixels; }
  Results results() const;
  // The same call with fewer gradients.
  Problem Only(Results results) const;
};

// These throw std::invalid_argument unless the buffers fit each other and the geometry.
Problem ForwardProblem(const Geometry& geometry, const Buffers& buffers, Options options);
Problem BackwardProblem(const Geometry& geometry, const Buffers& buffers, Options options);

}  // namespace jax_deform::cpu
