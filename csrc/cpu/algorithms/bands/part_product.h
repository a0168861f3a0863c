// A convolution's two backward products for one part of its input channels, a tile at a time and on one thread.
#pragma once

#include <utility>

#include "cpu/product/product.h"
#include "cpu/runtime/long_sum.h"

namespace jax_deform::cpu::bands {

template <class T>
class PartProduct {
 public:
  static constexpr int kTileRows = kRowsPerTerm;

  // Every thread has the same `product`, which is made for a part of `channels` channels.
  PartProduct(const Problem& problem, const Routines<T>& routines, const Product<T>& product, int channels,
              Arena& arena)
      : p_(problem),
        routines_(routines),
        product_(product),
        features_(p_.sizes.features),
        tap_size_(Index{channels} * features_),
        size_(p_.sizes.taps * tap_size_),
        sums_(arena.Take<T>(size_)),
        totals_(arena.Take<double>(p_.dkernel && p_.geometry.output_pixels > kShortSum * kTileRows ? size_ : 0)),
        packed_kernel_(arena.Take<T>(product.packed_kernel_size())),
        packed_cotangent_(arena.Take<T>(kTileRows * product.packed_cotangent_size())),
        scratch_(arena.Take<T>(product.scratch_size())),
        widened_{arena.Take<T>(p_.y.dtype == kDtypeOf<T> ? 0 : kTileRows * features_), features_},
        columns_{arena.Take<T>(kTileRows * ColumnStride(p_, channels)), ColumnStride(p_, channels)} {}

  static Index ColumnStride(const Problem& p, int channels) { return PaddedRow<T>(p.sizes.taps * channels); }

  // Turns to the part that starts at `channel`.
  void Begin(int channel) {
    if (std::exchange(channel_, channel) == channel) return;
    const int64_t tap_bytes = tap_size_ * SizeOf(p_.kernel.dtype);
    char* const part = reinterpret_cast<char*>(sums_);  // The sums are not in use between two parts.
    for (int tap = 0; tap < p_.sizes.taps; ++tap)
      std::memcpy(part + tap * tap_bytes, p_.kernel.At(TapStart(tap)), tap_bytes);
    for (int task = 0; task < product_.pack_tasks(); ++task)
      product_.PackKernel(task, true, p_.kernel.dtype, part, packed_kernel_, scratch_);
    for (int tap = 0; tap < p_.sizes.taps; ++tap)
      routines_.conversions.read(p_.kernel.dtype, p_.kernel.At(TapStart(tap)), tap_size_, sums_ + tap * tap_size_);
    moderate_kernel_ = routines_.conversions.are_moderate({sums_, 0}, 1, size_);
  }

  // Returns the cotangent of a tile's columns. To get dkernel, overwrite that with the columns, and call AddTile.
  Rows<T> ColumnCotangent(int64_t image, Range pixels) {
    const void* stored = p_.y.At(p_.y.Start(image) + Index{pixels.first} * features_);
    if (widened_.data)
      routines_.conversions.read_rows(p_.y.dtype, stored, features_, pixels.count, features_, widened_);
    cotangent_ = {
        {widened_.data ? widened_.data : static_cast<const T*>(stored), features_}, packed_cotangent_, kTileRows};
    product_.PackCotangent(cotangent_, 0, pixels.count);
    product_.ColumnGradient(packed_kernel_, cotangent_, 0, pixels.count, columns_);
    finite_ = moderate_kernel_ && routines_.conversions.are_moderate(cotangent_.plain, pixels.count, features_);
    return columns_;
  }

  // If this is true, the last result of ColumnCotangent is finite. Checking its factors is quicker than checking it.
  bool is_finite() const { return finite_; }

  void AddTile(int rows) {
    if (tiles_ == 0) std::fill_n(sums_, size_, T{0});
    product_.PackColumns(columns_, rows);
    for (int task = 0; task < product_.gradient_tasks(); ++task)
      product_.KernelGradient(task, cotangent_, columns_, rows, sums_, scratch_);
    if (++tiles_ % kShortSum || !totals_) return;
    for (Index i = 0; i < size_; ++i)
      totals_[i] = (tiles_ > kShortSum ? totals_[i] : 0) + std::exchange(sums_[i], T{0});
  }

  // Stores the sum of the tiles since the last call in this part's elements of `dkernel`, which has the kernel's shape.
  void TakeSum(T* dkernel) {
    for (Index i = 0; totals_ && tiles_ >= kShortSum && i < size_; ++i)
      sums_[i] = static_cast<T>(totals_[i] + sums_[i]);
    for (int tap = 0; tap < p_.sizes.taps; ++tap)
      std::copy_n(sums_ + tap * tap_size_, tap_size_, dkernel + TapStart(tap));
    tiles_ = 0;
  }

 private:
  Index TapStart(int tap) const { return (Index{tap} * p_.channels + channel_) * features_; }

  const Problem& p_;
  const Routines<T> routines_;
  const Product<T>& product_;
  const Index features_, tap_size_, size_;
  T* const sums_;
  double* const totals_;  // Long sums are flushed to these.
  T *const packed_kernel_, *const packed_cotangent_, *const scratch_;
  const Rows<T> widened_;  // a half-precision cotangent
  const Rows<T> columns_;
  typename Product<T>::Cotangent cotangent_{};
  int channel_ = -1, tiles_ = 0;
  bool moderate_kernel_ = false, finite_ = false;
};

}  // namespace jax_deform::cpu::bands
