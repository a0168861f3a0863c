// A plane is one group's channels of one image. A pass reads and writes a plane where it lies in the image, or else a
// float32 copy in the workspace. The threads that own the copies of two groups never write to one cache line.
#pragma once

#include "common/coordinates.h"
#include "cpu/pass.h"
#include "cpu/passes/planes/loops.h"
#include "cpu/runtime/tiling.h"

namespace jax_deform::cpu::planes {

// Whether the loops can take the call's samples.
inline bool SuitsLoops(const Problem& p) {
  const Geometry& g = p.geometry;
  for (int axis = 0; axis < g.rank; ++axis) {
    const auto has_cells = [&](const Level& level) { return level.shape[axis] >= 2; };
    if (IsPeriodic(g.boundary[axis]) || !std::all_of(g.levels, g.levels + g.level_count, has_cells)) return false;
  }
  const bool small_indices = int64_t{g.input_pixels} * p.channels <= INT32_MAX / 2;
  return !p.plain() && g.rank > 1 && !g.cubic && !g.slopes && !p.sizes.float64 && p.offset.dtype != Dtype::kFloat64 &&
         g.taps <= kBlockSamples && IsPlaneWidth(p.group_width()) && small_indices;
}

// The most groups, up to `most`, that divide the call's groups and whose taps fit one block.
inline int PartGroups(const Problem& p, int most) {
  int groups = std::clamp(most, 1, std::min(p.groups, kBlockSamples / p.geometry.taps));
  while (p.groups % groups) --groups;
  return groups;
}

class Planes {
 public:
  Planes(const Problem& p, bool copied)
      : width_(p.group_width()), channels_(p.channels), pixels_(p.geometry.input_pixels), copied_(copied) {}

  bool copied() const { return copied_; }

  // In elements.
  Index pixel_stride() const { return copied_ ? width_ : channels_; }
  Index group_stride() const { return copied_ ? CopySize() : width_; }

  // Room for the copies of `groups` planes, if any are made.
  float* Take(int64_t groups, Arena& arena) const { return arena.Take<float>(copied_ ? groups * CopySize() : 0); }

  // Where the planes from `group` on start. `copies` is where their copies do.
  float* Find(const Operand& operand, int64_t image, int group, float* copies) const {
    return copied_ ? copies : static_cast<float*>(operand.At(operand.Start(image) + group * width_));
  }

  void CopyIn(const SamplingRoutines<float>& routines, const Operand& from, int64_t image, Range groups, Range pixels,
              float* copies) const {
    ForEachPiece(from, image, groups, pixels, copies, [&](void* stored, int count, Rows<float> copy) {
      routines.read_rows(from.dtype, stored, channels_, count, width_, copy);
    });
  }

  void CopyOut(const SamplingRoutines<float>& routines, float* copies, const Operand& to, int64_t image, Range groups,
               Range pixels) const {
    ForEachPiece(to, image, groups, pixels, copies, [&](void* stored, int count, Rows<float> copy) {
      routines.write_rows(copy, count, width_, to.dtype, stored, channels_);
    });
  }

 private:
  Index CopySize() const { return PaddedRow<float>(Index{pixels_} * width_); }

  // A piece is so few pixels of a group that the next group finds them in the L1 cache.
  template <class Body>
  void ForEachPiece(const Operand& operand, int64_t image, Range groups, Range pixels, float* copies,
                    const Body& body) const {
    const int64_t start = operand.Start(image), end = pixels.first + pixels.count;
    const int64_t step = groups.count == 1 ? pixels.count : std::max(16, 4096 / channels_);
    for (int64_t pixel = pixels.first; copied_ && pixel < end; pixel += step) {
      for (int i = 0; i < groups.count; ++i) {
        body(operand.At(start + pixel * channels_ + (groups.first + i) * width_), std::min(step, end - pixel),
             {copies + i * CopySize() + pixel * width_, width_});
      }
    }
  }

  int width_, channels_, pixels_;
  bool copied_;
};

}  // namespace jax_deform::cpu::planes
