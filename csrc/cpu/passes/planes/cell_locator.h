// Finds the cells of a block's samples, for one part of the groups at a time.
#pragma once

#include <optional>

#include "cpu/passes/planes/planes.h"
#include "cpu/samples/blocks.h"

namespace jax_deform::cpu::planes {

class CellLocator {
 public:
  struct Scratch {
    Cells* cells;
    float *offset, *mask;
  };

  // A part is `groups` consecutive groups.
  CellLocator(const Problem& problem, const Routines<float>& routines, const Planes& planes, int groups, Arena& arena)
      : p_(problem),
        g_(p_.geometry),
        routines_(routines),
        loops_(*kPlaneLoops[routines.instructions.vector_set]),
        planes_(planes),
        groups_(groups),
        points_(groups * g_.taps),
        blocks_(g_, block_pixels()),
        pattern_(arena.Take<CellPattern>(1)),
        ones_(arena.Take<float>(kCellStride)) {}

  const PlaneLoops& loops() const { return loops_; }
  const Blocks& blocks() const { return blocks_; }
  int block_pixels() const { return kBlockSamples / points_; }
  int points() const { return points_; }  // the samples of one output pixel in a part

  Scratch Take(Arena& arena) const {
    return {arena.Take<Cells>(1), arena.Take<float>(kCellStride * g_.rank), arena.Take<float>(kCellStride)};
  }

  // Must be called once, before Find. The strides are those of the columns, or of their cotangent.
  void Prepare(Index pixel_stride, Index tap_stride) const {
    std::fill_n(ones_, kCellStride, 1.f);
    const int pixels = static_cast<int>(std::min<int64_t>(blocks_.pattern_pixels(), g_.output_pixels));
    const int count = pixels * points_ + kSampleAlignment;
    for (int tap = 0; tap < g_.taps; ++tap) {
      int place[kMaxRank], pixel[kMaxRank];
      Unravel(g_.rank, tap, g_.kernel_shape, place);
      const Level& level = g_.LevelOf(tap);
      for (int s = tap, run = 0; s < count; s += g_.taps, ++run) {
        const int group = run % groups_;
        if (group == 0) blocks_.InPattern(run / groups_, pixel);
        Index pitch = planes_.pixel_stride();
        pattern_->first[s] = static_cast<int>(level.first_pixel * pitch + group * planes_.group_stride());
        for (int axis = g_.rank; axis-- > 0; pitch *= level.shape[axis]) {
          pattern_->step[axis][s] = pixel[axis] * g_.strides[axis] + g_.TapStep(axis, place[axis]);
          pattern_->last_cell[axis][s] = level.shape[axis] - 2, pattern_->pitch[axis][s] = static_cast<int>(pitch);
        }
        if (s < block_pixels() * points_)
          pattern_->column[s] =
              static_cast<int>(run / groups_ * pixel_stride + tap * tap_stride + group * p_.group_width());
      }
    }
  }

  // For the part that starts at `group`. The result is empty if an offset or a mask is not finite.
  std::optional<CellBlock> Find(const Block& block, int group, bool slopes, const Scratch& scratch) const {
    const CellBlock found{pattern_,
                          scratch.cells,
                          g_.rank,
                          p_.group_width(),
                          block.count * points_,
                          planes_.pixel_stride(),
                          Read(p_.offset, block, group, g_.rank, scratch.offset),
                          p_.mask ? Read(p_.mask, block, group, 1, scratch.mask) : ones_};
    int window_start[kMaxRank];
    for (int axis = 0; axis < g_.rank; ++axis) window_start[axis] = g_.WindowStart(axis, block.origin[axis]);
    if (!loops_.locate(found, block.phase * points_, window_start, g_.boundary, slopes)) return std::nullopt;
    return found;
  }

  // Writes a block's values to an offset's or mask's gradient, which pixels must not share.
  void Write(const float* values, const Block& block, int group, int per_sample, const PerPixelOperand& to) const {
    const Index width = Index{points_} * per_sample, stride = Index{p_.samples_per_pixel()} * per_sample;
    const int64_t start = to.Start(block.image) + block.first * stride + group * g_.taps * per_sample;
    routines_.sampling.write_rows({values, width}, block.count, width, to.dtype, to.At(start), stride);
    FetchRowsAhead<true>(to.data, to.dtype, start + block.count * stride, block.count, width, stride);
  }

 private:
  // Returns the operand's own elements if they will do, and otherwise a copy in `scratch`.
  const float* Read(const PerPixelOperand& operand, const Block& block, int group, int per_sample,
                    float* scratch) const {
    const Index width = Index{points_} * per_sample, all = Index{p_.samples_per_pixel()} * per_sample;
    const Index count = block.count * width, padded = RoundUp(block.count * points_, kSampleAlignment) * per_sample;
    const float* values = scratch;
    blocks_.ForEachStretch(block, operand, all, [&](const Stretch& stretch) {
      const int64_t start = stretch.start + group * g_.taps * per_sample;
      if (stretch.stride)
        FetchRowsAhead<false>(operand.data, operand.dtype, start + stretch.count * all, stretch.count, width, all);
      if (operand.dtype == Dtype::kFloat32 && stretch.count == block.count && stretch.stride == width &&
          start + padded <= operand.size()) {
        values = static_cast<const float*>(operand.At(start));
      } else {
        routines_.sampling.read_rows(operand.dtype, operand.At(start), stretch.stride, stretch.count, width,
                                     {scratch + stretch.first * width, width});
      }
    });
    if (values == scratch) std::fill(scratch + count, scratch + padded, 0.f);
    return values;
  }

  const Problem& p_;
  const Geometry& g_;
  const Routines<float> routines_;
  const PlaneLoops& loops_;
  const Planes planes_;
  const int groups_, points_;
  const Blocks blocks_;
  CellPattern* const pattern_;
  float* const ones_;  // a mask that is absent
};

}  // namespace jax_deform::cpu::planes
