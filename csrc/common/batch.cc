#include "common/batch.h"

#include <algorithm>
#include <numeric>

namespace jax_deform {
namespace {

// Broadcasting lets small buffers describe any amount of work. This limit keeps the number of pixels in a batch within
// 64 bits.
constexpr int64_t kMaxImages = int64_t{1} << 31;

int64_t SaturatingProduct(int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

}  // namespace

Batch::Batch(size_t rank, std::initializer_list<const Buffer*> buffers, const Buffer& weights)
    : shape_(rank, 1), order_(rank) {
  for (const Buffer* buffer : buffers) {
    if (!*buffer) continue;
    Require(buffer->dims.size() >= rank, buffer->name, " must have ", rank, " batch axes, got ", buffer->dims);
    for (size_t axis = 0; axis < rank; ++axis) {
      if (shape_[axis] == 1) shape_[axis] = buffer->dims[axis];
    }
  }
  const auto varies = [&](size_t axis) { return weights && axis < weights.dims.size() && weights.dims[axis] != 1; };
  std::iota(order_.begin(), order_.end(), 0);
  std::stable_partition(order_.begin(), order_.end(), varies);
  for (size_t axis = 0; axis < rank; ++axis) {
    size_ = SaturatingProduct(size_, shape_[axis]);
    if (!varies(axis)) run_length_ = SaturatingProduct(run_length_, shape_[axis]);
  }
  Require(size_ <= kMaxImages, "the batch must have at most ", kMaxImages, " images, got ", shape_);
}

Operand Batch::Bind(const Buffer& buffer, const Dims& example) const {
  if (!buffer) return {};
  const Dims& dims = buffer.dims;
  const size_t rank = shape_.size();
  const auto broadcasts = [](int64_t full, int64_t size) { return size == full || size == 1; };
  Require(dims.size() == rank + example.size() && std::equal(shape_.begin(), shape_.end(), dims.begin(), broadcasts) &&
              std::equal(example.begin(), example.end(), dims.begin() + rank),
          buffer.name, " must be a batch of ", shape_, " with examples of ", example, ", got ", dims);

  Operand operand{buffer.data, buffer.dtype};
  operand.example_size = std::accumulate(example.begin(), example.end(), int64_t{1}, SaturatingProduct);
  Dims strides(rank);
  operand.examples = 1;
  for (size_t axis = rank; axis-- > 0;) {
    strides[axis] = operand.examples;
    operand.examples = SaturatingProduct(operand.examples, dims[axis]);
  }
  if (size_ == 0) return operand;

  int64_t divisor = size_;
  for (const size_t axis : order_) {
    divisor /= shape_[axis];
    if (dims[axis] == 1) continue;
    Operand::Term term{divisor, dims[axis], strides[axis]};
    if (operand.term_count > 0) {
      const Operand::Term& outer = operand.terms[operand.term_count - 1];
      if (outer.divisor == divisor * term.size && outer.stride == term.stride * term.size) {
        term.size *= outer.size;
        --operand.term_count;
      }
    }
    Require(operand.term_count < Operand::kMaxTerms, "the batch axes of ", buffer.name, ", ", dims,
            ", alternate between shared and unshared more than ", Operand::kMaxTerms, " times");
    operand.terms[operand.term_count++] = term;
  }
  return operand;
}

Operand Batch::BindUnshared(const Buffer& buffer, const Dims& example) const {
  const Operand operand = Bind(buffer, example);
  Require(operand && operand.examples == size_, buffer.name, " must have the whole batch ", shape_, ", got ",
          buffer.dims);
  return operand;
}

PerPixelOperand Batch::BindPerPixel(const Buffer& buffer, const Geometry& geometry, const Dims& point) const {
  if (!buffer) return {};
  Dims example(geometry.output_shape, geometry.output_shape + geometry.rank);
  for (size_t axis = 0; axis < example.size() && shape_.size() + axis < buffer.dims.size(); ++axis) {
    if (buffer.dims[shape_.size() + axis] == 1) example[axis] = 1;
  }
  example.insert(example.end(), point.begin(), point.end());

  PerPixelOperand operand{Bind(buffer, example)};
  operand.shared = operand.examples != size_;
  int64_t stride = std::accumulate(point.begin(), point.end(), int64_t{1}, SaturatingProduct);
  for (int axis = geometry.rank; axis-- > 0;) {
    operand.pixel_strides[axis] = example[axis] == 1 ? 0 : stride;
    operand.shared |= example[axis] != geometry.output_shape[axis];
    stride = SaturatingProduct(stride, example[axis]);
  }
  return operand;
}

}  // namespace jax_deform
