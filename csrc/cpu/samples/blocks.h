// Walks over output pixels, image by image and within an image block by block. A block is a few consecutive output
// pixels whose samples are located together.
#pragma once

#include <algorithm>

#include "common/batch.h"
#include "common/geometry.h"

namespace jax_deform::cpu {

// Consecutive pixels of one image. Pixels are numbered through the whole batch, image after image.
struct Span {
  int64_t image;
  int first, count;  // within the image
  int row;           // how many pixels of the range being walked came before
};

template <class Body>
void ForEachImage(int64_t image_pixels, int64_t begin, int64_t end, const Body& body) {
  for (int64_t pixel = begin; pixel < end;) {
    const int first = static_cast<int>(pixel % image_pixels);
    const int count = static_cast<int>(std::min<int64_t>(end - pixel, image_pixels - first));
    body(Span{pixel / image_pixels, first, count, static_cast<int>(pixel - begin)});
    pixel += count;
  }
}

inline void Unravel(int rank, int index, const int* shape, int* coordinates) {
  if (rank == 1) jax_deform::Unravel<1>(index, shape, coordinates);
  if (rank == 2) jax_deform::Unravel<2>(index, shape, coordinates);
  if (rank == 3) jax_deform::Unravel<3>(index, shape, coordinates);
}

// The pattern lists the positions of consecutive output pixels relative to the first of them. It is computed once, and
// serves every block. For a block, the pattern's first pixel is the output pixel `origin`, and the block starts `phase`
// pixels into the pattern.
struct Block : Span {
  int origin[kMaxRank];
  int phase;
};

// Some of a block's pixels, whose elements in an operand are evenly spaced.
struct Stretch {
  int first, count;  // within the block
  int64_t start, stride;
};

// A block usually lies within one row of the output. If the output's last axes are so short that a slice of them fits
// in a block, a block spans several slices instead.
class Blocks {
 public:
  Blocks(const Geometry& geometry, int most_pixels) : g_(geometry), most_pixels_(most_pixels), axis_(g_.rank - 1) {
    while (axis_ > 0 && int64_t{slice_} * g_.output_shape[axis_] <= most_pixels) slice_ *= g_.output_shape[axis_--];
  }

  // No block reaches past this many pixels of the pattern.
  int pattern_pixels() const { return 2 * most_pixels_ - 1; }

  // Where a pixel of the pattern lies, from its origin.
  void InPattern(int pixel, int* coordinates) const {
    const int last = slice_ * g_.output_shape[axis_] - 1;
    Unravel(g_.rank, std::min(pixel, last), g_.output_shape, coordinates);
  }

  // Makes `block` each block of the output pixels [begin, end) in turn, and calls body(). A block may take only a few
  // hundred cycles, so this moves on from one to the next without dividing or copying.
  template <class Body>
  void ForEach(int64_t begin, int64_t end, Block& block, const Body& body) const {
    ForEachImage(g_.output_pixels, begin, end, [&](const Span& span) {
      block.image = span.image, block.first = span.first, block.row = span.row;
      block.phase = span.first % slice_;
      Unravel(g_.rank, block.first - block.phase, g_.output_shape, block.origin);
      for (int left = span.count; left > 0; left -= block.count) {
        const int rest_of_axis = (g_.output_shape[axis_] - block.origin[axis_]) * slice_ - block.phase;
        block.count = std::min({most_pixels_, left, rest_of_axis});
        body();
        block.first += block.count, block.row += block.count, block.phase += block.count;
        const int slices = slice_ == 1 ? block.phase : block.phase / slice_;
        block.phase -= slices * slice_, block.origin[axis_] += slices;
        for (int axis = axis_; axis > 0 && block.origin[axis] == g_.output_shape[axis]; --axis)
          block.origin[axis] = 0, ++block.origin[axis - 1];
      }
    });
  }

  // Calls body(stretch) over a block, for an operand with `width` elements for each pixel. The whole block is one
  // stretch, unless the operand is broadcast along some of the block's axes and not along others.
  template <class Body>
  void ForEachStretch(const Block& block, const PerPixelOperand& operand, int64_t width, const Body& body) const {
    if (!operand.shared && operand.term_count <= 1)  // The images are then stored in order, one after another.
      return body(Stretch{0, block.count, block.image * operand.example_size + block.first * width, width});
    bool varies = false, repeats = false;
    for (int axis = axis_; axis < g_.rank; ++axis) {
      if (g_.output_shape[axis] > 1) (operand.pixel_strides[axis] ? varies : repeats) = true;
    }
    int inner = g_.rank - 1;
    while (inner > 0 && g_.output_shape[inner] == 1) --inner;
    for (int done = 0; done < block.count;) {
      int at[kMaxRank];
      Unravel(g_.rank, block.first + done, g_.output_shape, at);
      Stretch stretch{done, block.count - done, operand.Start(block.image), operand.pixel_strides[inner] ? width : 0};
      if (varies && repeats) stretch.count = std::min(stretch.count, g_.output_shape[inner] - at[inner]);
      for (int axis = 0; axis < g_.rank; ++axis) stretch.start += at[axis] * operand.pixel_strides[axis];
      body(stretch);
      done += stretch.count;
    }
  }

 private:
  const Geometry& g_;
  const int most_pixels_;
  int axis_, slice_ = 1;  // `slice_` counts the pixels of the axes after `axis_`
};

}  // namespace jax_deform::cpu
