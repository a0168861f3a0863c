// Cuts a convolution's output into 4x4 tiles of its last two axes, and says which calls repay that.
//
// A 3-D window is several slices, each a 3x3 window at another depth of the volume. A 2-D window is one slice.
#pragma once

#include "cpu/algorithm.h"
#include "cpu/algorithms/winograd/loops.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/window.h"

namespace jax_deform::cpu::winograd {

// Tiles are numbered through the whole batch, image after image.
struct Tile {
  int64_t image;
  int depth, row, column;  // of its first output
};

class Tiles {
 public:
  // dx is a convolution too: of the cotangent, with the taps in reverse order. `adjoint` asks for that one.
  Tiles(const Geometry& geometry, bool adjoint) : window_(geometry) {
    for (Axis& axis : window_.axes) {
      if (adjoint) axis = {axis.size, axis.count, axis.taps, -axis.Position(0, axis.taps - 1), 1, axis.step};
    }
    down_ = CeilDiv(window_.axes[1].count, kTileSide), across_ = CeilDiv(window_.axes[2].count, kTileSide);
  }

  const Window& window() const { return window_; }
  int slices() const { return window_.axes[0].taps; }
  int64_t per_image() const { return int64_t{window_.axes[0].count} * down_ * across_; }

  Tile At(int64_t number) const {
    const int own = static_cast<int>(number % per_image());
    return {number / per_image(), own / across_ / down_, own / across_ % down_ * kTileSide, own % across_ * kTileSide};
  }

  // These list the pixels of `operand` that a tile reads or writes. `outside` stands in for any that does not exist.
  void ListInputs(const Tile& tile, int slice, const Operand& operand, int channels, void* outside,
                  void** starts) const {
    const auto [depths, rows, columns] = window_.axes;
    List<kTileInputSide>(
        {tile.image, depths.Pixel(tile.depth, slice), rows.Position(tile.row, 0), columns.Position(tile.column, 0)},
        rows.size, columns.size, operand, channels, outside, starts);
  }
  void ListOutputs(const Tile& tile, const Operand& operand, int channels, void* outside, void** starts) const {
    List<kTileSide>(tile, window_.axes[1].count, window_.axes[2].count, operand, channels, outside, starts);
  }

 private:
  template <int kSide>
  static void List(const Tile& corner, int height, int width, const Operand& operand, int channels, void* outside,
                   void** starts) {
    char* const image = static_cast<char*>(operand.At(operand.Start(corner.image)));
    const int64_t pixel_bytes = int64_t{channels} * SizeOf(operand.dtype);
    for (int row = corner.row; row < corner.row + kSide; ++row, starts += kSide) {
      std::fill_n(starts, kSide, outside);
      if (corner.depth == kOutside || row < 0 || row >= height) continue;
      const int64_t first = ((int64_t{corner.depth} * height + row) * width + corner.column) * pixel_bytes;
      const int begin = std::max(-corner.column, 0), end = std::min(width - corner.column, kSide);
      for (int i = begin; i < end; ++i) starts[i] = image + (first + i * pixel_bytes);
    }
  }

  Window window_;
  int down_, across_;
};

// Calls body(first channel) for vectors that cover `channels`. The last may overlap the one before it.
template <class Body>
void ForEachVector(Range channels, int lanes, const Body& body) {
  for (int done = 0; done < channels.count; done += lanes)
    body(channels.first + std::min(done, channels.count - lanes));
}

// Whether the call allows Winograd's algorithm, and is quicker by it. This ignores the batch size, so that an image
// gives identical results alone and in a batch.
inline bool Repays(const Problem& p, const InstructionSet& instructions) {
  const Sizes& sizes = p.sizes;
  const int lanes = Routines<float>{instructions}.products.lanes;
  if (!p.plain() || !p.options.may_approximate || sizes.float64 || sizes.feature_groups != 1) return false;
  if (sizes.rank == 1 || std::min(sizes.channels, sizes.features) < lanes) return false;
  const Tiles tiles(p.geometry, false);
  for (const Axis& axis : tiles.window().axes) {
    const bool transformed = &axis != tiles.window().axes;
    if (axis.stride != 1 || axis.boundary != Boundary::kZeros) return false;
    if (transformed && (axis.taps != 3 || axis.step != 1)) return false;
  }

  constexpr double kMostKernelBytes = 16 << 20;  // once transformed
  const double inputs = 1.0 * tiles.slices() * sizes.channels, outputs = RoundUp(sizes.features, lanes);
  if (kTilePoints * inputs * outputs * sizeof(float) > kMostKernelBytes) return false;

  // The costs are in cycles, and are fitted to timings. A cycle does two vectors of multiply-adds, or four in bfloat16.
  constexpr double kProductCost = 0.6, kInputCost = 200, kOutputCost = 150, kKernelCost = 150;
  const double product = inputs * outputs / lanes,
               direct_cost = sizes.bfloat16_products && instructions.pairs ? 0.25 : 0.5;
  const double tile = kTilePoints * kProductCost * product + (kInputCost * inputs + kOutputCost * outputs) / lanes;
  return tiles.per_image() * tile + kKernelCost * product <
         direct_cost * p.geometry.output_pixels * kTileTaps * product;
}

}  // namespace jax_deform::cpu::winograd
