// Region pooling. Each box is cut into bins, and each bin is the mean of an even grid of samples.
// jax_deform/_core/regions.py defines it. Here x may hold several maps, called planes, and each bin reads one plane.
//
// Interpolation and the grid are both separable, so a bin is a weighted sum of the pixels under it, each read once.
#pragma once

#include "common/batch.h"
#include "cpu/problem.h"

namespace jax_deform::cpu {

// The handler's attributes, unchecked. Each holds one number, or one for each axis.
struct PoolAttributes {
  Dims planes, margin_halves, mean_of_kept, channels_first;
  Dims box_bins, samples, in_size;
};

template <class Get>
PoolAttributes ReadPoolAttributes(const Get& get) {
  return {get("planes"),   get("margin_halves"), get("mean_of_kept"), get("channels_first"),
          get("box_bins"), get("samples"),       get("in_size")};
}

// A call makes y, or else, from a cotangent, those gradients that are present. Only x and y have the data's dtype.
struct PoolBuffers {
  Buffer x, offset, mask, grid, cotangent;
  Buffer y, dx, doffset, dmask;
};

// For each bin, `grid` holds the box's size, the number of samples and the number of the first sample, each for both
// axes, and then the plane.
constexpr int kGridSize = 0, kGridCount = 2, kGridFirst = 4, kGridPlane = 6, kGridFields = 7;

// A pyramid is pooled by one call for each of its maps, and they all write the same y. This plane marks a bin that
// belongs to another of those calls. Its part of y is left as it is, and its gradients are 0.
constexpr double kOtherCall = -2;

struct Pooling {
  int planes, shape[2], box_bins[2], samples[2];
  double margin;
  bool mean_of_kept, in_size[2], float64;
  bool differentiated[2];  // whether a sample is the slope of the interpolation along each axis
  // Whether x is (planes, C, H, W) and y is (boxes, C, Ph, Pw), as in PyTorch. A box's bins then share one offset.
  bool channels_first;
  int bins, channels, groups;
  int64_t images, images_per_example;  // The images that share an example of x are consecutive.
  Operand x, offset, mask, grid, cotangent, y, dx, doffset, dmask;

  int bins_per_box() const { return box_bins[0] * box_bins[1]; }

  // The rest is what chooser.h needs of a call. One algorithm always computes all the results.
  bool empty() const { return images == 0; }
  bool sums_in_double() const { return float64; }
  std::vector<const Operand*> written() const { return {&y, &dx, &doffset, &dmask}; }
  Pooling Only(Results) const { return *this; }
  Results results() const { return (y ? kY : 0) | (dx ? kDx : 0) | (doffset ? kDoffset : 0) | (dmask ? kDmask : 0); }
};

// Throws std::invalid_argument if the buffers and attributes disagree.
Pooling BindPooling(const Geometry& geometry, const PoolAttributes& attributes, const PoolBuffers& buffers);

}  // namespace jax_deform::cpu
