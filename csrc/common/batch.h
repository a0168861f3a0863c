// Keeps the broadcasting of batch axes out of the kernels. A kernel numbers the batch's images from 0, and asks each
// operand which of its examples an image uses. An example is what an operand holds for one image, and images may share
// one. Sizes come from the buffers, never from attributes, because XLA hands each device only its part of a sharded
// batch.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "common/buffer.h"
#include "common/geometry.h"

namespace jax_deform {

// A checked buffer. It is trivially copyable, so it can be a CUDA kernel's argument.
struct Operand {
  // An example's number is a sum of terms, each for a run of adjacent batch axes that the operand does not share. So
  // only batch axes that alternate between shared and unshared use up the terms.
  static constexpr int kMaxTerms = 8;
  struct Term {
    int64_t divisor, size, stride;
  };

  void* data = nullptr;
  Dtype dtype = Dtype::kAbsent;
  int64_t examples = 0, example_size = 0;
  int term_count = 0;
  Term terms[kMaxTerms] = {};

  JD_HOST_DEVICE explicit operator bool() const { return dtype != Dtype::kAbsent; }
  JD_HOST_DEVICE int64_t size() const { return examples * example_size; }

  // Which of its examples image number `image` of the batch uses.
  JD_HOST_DEVICE int64_t Example(int64_t image) const {
    int64_t example = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // There is usually one term, and its 64-bit divisions are long.
#endif
    for (int i = 0; i < term_count; ++i) example += image / terms[i].divisor % terms[i].size * terms[i].stride;
    return example;
  }

  // The first element of the example that the image uses.
  JD_HOST_DEVICE int64_t Start(int64_t image) const { return Example(image) * example_size; }

  JD_HOST_DEVICE void* At(int64_t element) const { return static_cast<char*>(data) + element * SizeOf(dtype); }
};

// An offset, a mask or a gradient of one: (*batch, *out, ...), where axes of `out` may be shared too.
struct PerPixelOperand : Operand {
  int64_t pixel_strides[kMaxRank] = {};  // in elements; 0 along a shared axis
  bool shared = false;                   // whether any element serves several samples, so that its gradient is a sum
};

class Batch {
 public:
  // Broadcasts the first `rank` axes of the buffers that are present. Images are numbered so that those which use one
  // example of `weights` are consecutive, and such images are called a run. Without `weights` the order is row-major,
  // and all the images are one run.
  Batch(size_t rank, std::initializer_list<const Buffer*> buffers, const Buffer& weights = {});

  int64_t size() const { return size_; }
  int64_t run_length() const { return run_length_; }

  // These check that a buffer is (*batch, *example) or (*batch, *out, *point). Absent buffers give absent operands.
  Operand Bind(const Buffer& buffer, const Dims& example) const;
  PerPixelOperand BindPerPixel(const Buffer& buffer, const Geometry& geometry, const Dims& point) const;

  // The same for a result that every image writes.
  Operand BindUnshared(const Buffer& buffer, const Dims& example) const;

 private:
  Dims shape_;
  std::vector<size_t> order_;  // the axes, from the slowest in the numbering of images to the fastest
  int64_t size_ = 1, run_length_ = 1;
};

}  // namespace jax_deform
