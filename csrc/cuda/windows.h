// From a window's number to its place in the batch, and to its offsets and masks. A kernel works this out once for all
// the window's taps, which then need only 32-bit arithmetic.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/examples.h"
#include "cuda/gather.h"

namespace jax_deform::cuda {

// The windows of one launch. They are numbered by image, output pixel and group.
struct Portion {
  int64_t first_window;
  uint32_t first_image, first_pixel, windows;
};

// There is one, unless the call has billions of windows.
inline std::vector<Portion> Portions(const Gather& gather) {
  const int64_t pixels = gather.geometry.output_pixels, end = gather.images * pixels;
  std::vector<Portion> portions;
  for (int64_t first = 0, count; first < end; first += count) {
    count = std::min({end - first, MaxWindowsPerLaunch() / gather.groups, INT32_MAX - first % pixels});
    portions.push_back({first * gather.groups, static_cast<uint32_t>(first / pixels),
                        static_cast<uint32_t>(first % pixels), static_cast<uint32_t>(count * gather.groups)});
  }
  return portions;
}

// An offset or a mask.
struct PerSampleArray {
  const char* data;
  Dtype dtype;
  int element_bytes;
  uint32_t sample_bytes;
  uint64_t example_bytes, pixel_bytes[kMaxRank];
  Examples examples;

  PerSampleArray(const PerPixelOperand& operand, int64_t images, int components)
      : data(static_cast<const char*>(operand.data)),
        dtype(operand.dtype),
        element_bytes(operand ? SizeOf(dtype) : 0),
        sample_bytes(components * element_bytes),
        example_bytes(operand.example_size * element_bytes),
        examples(operand, images) {
    for (int axis = 0; axis < kMaxRank; ++axis) pixel_bytes[axis] = operand.pixel_strides[axis] * element_bytes;
  }

  // `sample` counts from the first of the output pixel.
  template <int kRank>
  JD_DEVICE const char* At(uint32_t image, const uint32_t* pixel, uint32_t sample) const {
    const char* start = data + examples.Of(image) * example_bytes + uint64_t{sample} * sample_bytes;
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) start += pixel[axis] * pixel_bytes[axis];
    return start;
  }
};

template <int kRank>
struct Window {
  uint32_t image, pixel, group;
  int start[kRank];             // where its first tap lies
  const char *offsets, *masks;  // those of its first tap
};

struct Windows {
  Geometry geometry;
  Divisor groups, output_pixels, taps, output_shape[kMaxRank], kernel_shape[kMaxRank];
  Divisor spans;  // A filter has so many spans along each axis, and a sample has a part for each combination.
  int part_count, part_bits;
  // Linear interpolation and its derivative have short code of their own. `slopes` has a bit for each axis of order 1.
  int linear_orders[kMaxRank] = {}, slopes = 0;
  bool is_linear = true;
  bool is_linear_and_narrow;  // Narrow means that neither the offset nor the mask is in float64.
  PerSampleArray offset, mask;
  const int32_t* origin;
  uint32_t max_origin[kMaxRank] = {};  // The host cannot check an origin. This keeps the taps within `kMaxCoordinate`.

  explicit Windows(const Gather& gather)
      : geometry(gather.geometry),
        groups(gather.groups),
        output_pixels(geometry.output_pixels),
        taps(geometry.taps),
        spans(CeilDiv(geometry.support(), 2)),
        part_count(gather.parts()),
        part_bits(gather.part_bits()),
        offset(gather.offset, gather.images, geometry.rank),
        mask(gather.mask, gather.images, 1),
        origin(gather.origin) {
    for (int axis = 0; axis < geometry.rank; ++axis) {
      output_shape[axis] = Divisor(geometry.output_shape[axis]);
      kernel_shape[axis] = Divisor(geometry.kernel_shape[axis]);
      max_origin[axis] = kMaxCoordinate - geometry.WindowStart(axis, geometry.output_shape[axis] - 1) -
                         geometry.TapStep(axis, geometry.kernel_shape[axis] - 1);
      linear_orders[axis] = geometry.filters[axis].LinearOrder();
      is_linear &= linear_orders[axis] >= 0;
      slopes |= (linear_orders[axis] == 1) << axis;
    }
    is_linear_and_narrow = is_linear && gather.offset.dtype != Dtype::kFloat64 && gather.mask.dtype != Dtype::kFloat64;
  }

  template <int kRank>
  JD_DEVICE Window<kRank> At(const Portion& portion, uint32_t index) const {
    const Division by_group = groups.Divide(index);
    const Division by_image = output_pixels.Divide(portion.first_pixel + by_group.quotient);
    Window<kRank> window{portion.first_image + by_image.quotient, by_image.remainder, by_group.remainder};
    uint32_t pixel[kRank];
    Unravel<kRank>(window.pixel, output_shape, pixel);
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      const uint32_t moved = origin ? min(static_cast<uint32_t>(__ldg(origin + axis)), max_origin[axis]) : 0;
      window.start[axis] = geometry.WindowStart(axis, static_cast<int>(pixel[axis])) + static_cast<int>(moved);
    }
    window.offsets = offset.At<kRank>(window.image, pixel, window.group * geometry.taps);
    window.masks = mask.At<kRank>(window.image, pixel, window.group * geometry.taps);
    return window;
  }
};

}  // namespace jax_deform::cuda
