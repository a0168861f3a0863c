// Winograd's F(4x4, 3x3) computes a tile of 4x4 outputs of a 3x3 convolution with 36 multiplications, not 144. It
// evaluates the tile's 6x6 inputs and the kernel as polynomials at 36 points, multiplies the two at each point, and
// interpolates the outputs from the products. The sum over input channels becomes one matrix product for each point.
//
// Each transform here takes one vector of channels.
#pragma once

#include "cpu/simd/routines.h"

namespace jax_deform::cpu {

constexpr int kTileSide = 4, kTileInputSide = 6;
constexpr int kTileOutputs = kTileSide * kTileSide, kTilePoints = kTileInputSide * kTileInputSide, kTileTaps = 9;

// Where a tile's pixels start, row by row, and the vector's first channel.
// The loops take it by reference, because copying it to the stack just after it was written stalls the processor.
struct TilePixels {
  void* const* starts;
  Dtype dtype;
  Index channel;
};

// A set of a tile's outputs, with one bit for each, row by row.
using TileOutputSet = uint16_t;
constexpr TileOutputSet kEveryTileOutput = 0xffff;

struct WinogradLoops {
  // From 36 pixels to 36 points. Unless `norms` is null, adds to `energy` the pixels' sum of squares times `norms`.
  void (*from_inputs)(const TilePixels& pixels, Rows<float> points, const float* norms, float* energy);
  // From 9 taps to 36 points. Raises `norms` to the taps' sum of squares wherever that is larger.
  void (*from_taps)(Rows<const float> taps, Rows<float> points, float* norms);
  // From 36 points to 16 pixels of float32. Those in `zero_outputs` lose their rounding errors, and become 0.
  void (*to_outputs)(Rows<const float> points, const TilePixels& pixels, TileOutputSet zero_outputs);

  // The adjoints of the last two, for the kernel's gradient.
  void (*from_outputs)(const TilePixels& pixels, Rows<float> points);
  void (*to_taps)(Rows<const float> points, Rows<float> taps);

  // Those of `candidates` whose 3x3 windows hold only zeros. This reads `channels` channels, at least one vector.
  TileOutputSet (*with_zero_windows)(const TilePixels& pixels, int channels, TileOutputSet candidates);
};

JD_DECLARE_LOOPS(WinogradLoops, kWinogradLoops);

}  // namespace jax_deform::cpu
