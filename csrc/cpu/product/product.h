// A convolution's three matrix products: the columns times the kernel, and the gradients of that in each factor. y is
// the result, and its cotangent is the gradient that arrives for y. To pack a factor is to copy it into the order in
// which the inner loops read it.
#pragma once

#include <algorithm>
#include <memory>
#include <type_traits>

#include "cpu/problem.h"
#include "cpu/simd/routines.h"

namespace jax_deform::cpu {

// The size of each of the fewest equal shares of `total` that are at most `most`.
inline int EvenShare(int total, int most) { return CeilDiv(total, CeilDiv(total, std::max(most, 1))); }

constexpr int kRowsPerTerm = 128;

// The kernel is (K, C / F, O), a row of the columns is (K, C), and a row of y or its cotangent is (O).
template <class T>
class Product {
 public:
  virtual ~Product() = default;

  virtual const char* name() const = 0;

  // Whether Forward takes its columns as bfloat16, in half the room. Narrow rounds sampled columns to that form.
  virtual bool takes_bfloat16() const { return false; }
  virtual void Narrow(Rows<const T> /*columns*/, int /*rows*/, Rows<T> /*narrowed*/) const {}

  // These are numbers of elements: of the kernel when it is packed for either direction, of one row of the packed
  // cotangent, and of one thread's scratch.
  virtual int64_t packed_kernel_size() const = 0;
  virtual int64_t packed_cotangent_size() const = 0;
  virtual int64_t scratch_size() const = 0;

  // Packs the kernel for Forward, or for ColumnGradient if `backward`, in independent tasks.
  virtual int pack_tasks() const = 0;
  virtual void PackKernel(int task, bool backward, Dtype dtype, const void* kernel, T* packed, T* scratch) const = 0;

  // `columns` has a run for each tap. The result's bits do not depend on where the runs lie.
  virtual void Forward(const T* kernel, const Runs<T>& columns, int rows, Rows<T> y, T* scratch) const = 0;

  // The cotangent of up to `capacity` rows, both plain and packed. PackCotangent must start at an even row.
  struct Cotangent {
    Rows<const T> plain;
    T* packed;
    Index capacity;
  };
  virtual void PackCotangent(const Cotangent& dy, int first_row, int rows) const = 0;
  virtual void ColumnGradient(const T* kernel, const Cotangent& dy, int first_row, int rows,
                              Rows<T> dcolumns) const = 0;

  // Readies columns for KernelGradient, in place. It must start at an even row.
  virtual void PackColumns(Rows<T>, int /*rows*/) const {}

  // KernelGradient adds the gradient from the first `rows` rows, in tasks that each own a part of `dkernel`. Divide
  // makes the tasks small enough for so many threads, and changes no bit of the result. Each element of `dkernel` gets
  // one partial sum from every rows_per_term() rows.
  virtual void Divide(int /*threads*/) {}
  virtual int rows_per_term() const { return kRowsPerTerm; }
  virtual int gradient_tasks() const = 0;
  virtual void KernelGradient(int task, const Cotangent& dy, Rows<const T> columns, int rows, T* dkernel,
                              T* scratch) const = 0;
};

// Returns the quickest kind of product, or null for `gather`. The choice ignores the batch size, so that an image gives
// identical results alone and in a batch. With `channels`, the product is of the same kind, but takes only so many of
// the input channels of a single feature group.
template <class T>
std::unique_ptr<Product<T>> MakeProduct(const Sizes& sizes, const Routines<T>& routines, bool backward = false,
                                        int channels = 0);

template <class T>
const char* NameOf(const std::unique_ptr<Product<T>>& product) {
  return product ? product->name() : "";
}

}  // namespace jax_deform::cpu
