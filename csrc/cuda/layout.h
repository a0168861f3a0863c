// Where a window's channels lie in the image and in the columns.
#pragma once

#include "cuda/examples.h"
#include "cuda/gather.h"

namespace jax_deform::cuda {

// `count` steps of `stride` elements after `first`. One instruction at any distance, because a step's bytes fit 32
// bits.
template <class T>
JD_DEVICE T* Advance(T* first, uint32_t count, uint32_t stride) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  const uint32_t step_bytes = stride * static_cast<uint32_t>(sizeof(T));
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) + uint64_t{step_bytes} * count);
}

// Of x and of dx.
struct ImageLayout {
  Examples examples;
  uint64_t example_size;
  uint32_t channels, group_width;

  explicit ImageLayout(const Gather& gather)
      : examples(gather.x ? gather.x : gather.dx, gather.images),
        example_size(int64_t{gather.geometry.input_pixels} * gather.channels),
        channels(gather.channels),
        group_width(gather.group_width()) {}

  JD_DEVICE uint64_t Start(uint32_t image) const { return examples.Of(image) * example_size; }
  JD_DEVICE uint64_t GroupStart(uint32_t image, uint32_t group) const { return Start(image) + group * group_width; }

  template <class T>
  JD_DEVICE T* AtPixel(T* first_pixel, int pixel) const {
    return Advance(first_pixel, pixel, channels);
  }
};

// A row is one tap's channels in one plane. An element lies at Start + Channel + tap * tap_stride.
struct ColumnsLayout {
  Examples examples;
  Divisor examples_per_shard, plane_width;
  uint64_t example_rows, other_planes_rows, plane_size;
  uint32_t pixel_rows, row_size, tap_stride;

  explicit ColumnsLayout(const Gather& gather)
      : examples(gather.columns, gather.images),
        examples_per_shard(gather.columns.examples_per_shard),
        plane_width(gather.columns.plane_width),
        example_rows(gather.columns.example_size / gather.columns.plane_width),
        other_planes_rows((gather.columns.planes - 1) * gather.columns.examples_per_shard * example_rows),
        plane_size(gather.columns.examples_per_shard * gather.columns.example_size),
        pixel_rows(gather.columns.taps),
        row_size(gather.columns.plane_width),
        tap_stride(gather.columns.taps == 1 ? 0 : row_size) {}

  // That of an output pixel's first tap, in the first plane.
  JD_DEVICE uint64_t Row(uint32_t image, uint32_t pixel) const {
    const uint32_t example = examples.Of(image), shard = examples_per_shard.Divide(example).quotient;
    return example * example_rows + shard * other_planes_rows + uint64_t{pixel} * pixel_rows;
  }

  JD_DEVICE uint64_t Start(uint32_t image, uint32_t pixel) const { return Row(image, pixel) * row_size; }

  template <class T>
  JD_DEVICE T* AtRow(T* first_row, uint32_t row) const {
    return Advance(first_row, row, row_size);
  }

  JD_DEVICE uint64_t Channel(uint32_t channel) const {
    const Division by_plane = plane_width.Divide(channel);
    return by_plane.quotient * plane_size + by_plane.remainder;
  }
};

}  // namespace jax_deform::cuda
