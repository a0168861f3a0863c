// Where the backward pass reads x and sums dx: in the operands themselves, or in a copy of each group's channels. A
// copy is in the type of sums, and shares no cache line with another group's, so two threads' groups never slow each
// other.
#pragma once

#include "cpu/engine/sampler.h"

namespace jax_deform::cpu::bands {

template <class T>
class GroupCopies {
 public:
  GroupCopies(const Problem& p, bool used)
      : width_(p.group_width()), channels_(p.channels), pixels_(p.geometry.input_pixels), used_(used) {}

  bool used() const { return used_; }
  ImageLayout layout() const { return used_ ? ImageLayout{width_, CopySize()} : ImageLayout{channels_, width_}; }

  // Room for the copies of so many groups, if copies are used.
  T* Take(int64_t groups, Arena& arena) const { return arena.Take<T>(used_ ? groups * CopySize() : 0); }

  void CopyIn(const ConversionRoutines<T>& routines, const Operand& from, int64_t image, Range groups, Range pixels,
              T* copies) const {
    ForEachRun(from, image, groups, pixels, copies, [&](void* stored, int count, Rows<T> copy) {
      routines.read_rows(from.dtype, stored, channels_, count, width_, copy);
    });
  }

  void CopyOut(const ConversionRoutines<T>& routines, T* copies, const Operand& to, int64_t image, Range groups,
               Range pixels) const {
    ForEachRun(to, image, groups, pixels, copies, [&](void* stored, int count, Rows<T> copy) {
      routines.write_rows(copy, count, width_, to.dtype, stored, channels_);
    });
  }

 private:
  Index CopySize() const { return PaddedRow<T>(Index{pixels_} * width_); }

  // Takes so few pixels of one group at a time that the next group finds those pixels in the L1 cache.
  template <class Body>
  void ForEachRun(const Operand& operand, int64_t image, Range groups, Range pixels, T* copies,
                  const Body& body) const {
    const int64_t start = operand.Start(image), end = pixels.first + pixels.count;
    const int64_t step = groups.count == 1 ? pixels.count : std::max(16, 4096 / channels_);
    for (int64_t pixel = pixels.first; used_ && pixel < end; pixel += step) {
      for (int i = 0; i < groups.count; ++i) {
        body(operand.At(start + pixel * channels_ + (groups.first + i) * width_), std::min(step, end - pixel),
             {copies + i * CopySize() + pixel * width_, width_});
      }
    }
  }

  int width_, channels_, pixels_;
  bool used_;
};

}  // namespace jax_deform::cpu::bands
