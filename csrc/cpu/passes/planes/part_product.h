// A convolution's two backward products for one part of its input channels, on one thread.
#pragma once

#include "cpu/product/product.h"
#include "cpu/runtime/long_sum.h"

namespace jax_deform::cpu::planes {

class PartProduct {
 public:
  static constexpr int kTileRows = kRowsPerTerm;

  // Every thread has the same `product`, which is for `channels` channels.
  PartProduct(const Problem& problem, const Routines<float>& routines, const Product<float>& product, int channels,
              Arena& arena)
      : p_(problem),
        routines_(routines),
        product_(product),
        features_(p_.sizes.features),
        tap_size_(Index{channels} * features_),
        sums_(arena.Take<float>(p_.sizes.taps * tap_size_)),
        packed_kernel_(arena.Take<float>(product.packed_kernel_size())),
        packed_cotangent_(arena.Take<float>(kTileRows * product.packed_cotangent_size())),
        scratch_(arena.Take<float>(product.scratch_size())),
        widened_{arena.Take<float>(p_.y.dtype == Dtype::kFloat32 ? 0 : kTileRows * features_), features_},
        columns_{nullptr, ColumnStride(p_, channels)} {
    columns_.data = arena.Take<float>(kTileRows * columns_.stride);
  }

  static Index ColumnStride(const Problem& p, int channels) { return PaddedRow<float>(p.sizes.taps * channels); }

  // Starts on the part from `channel` of one image. `totals` is that image's own dkernel.
  void Begin(int channel, double* totals) {
    if (channel != channel_) PackKernel(channel);
    channel_ = channel, totals_ = totals, terms_ = 0;
    std::fill_n(sums_, p_.sizes.taps * tap_size_, 0.f);
    for (int tap = 0; totals && tap < p_.sizes.taps; ++tap) std::fill_n(totals + TapStart(tap), tap_size_, 0.0);
  }

  // The cotangent of a tile's columns. The caller overwrites it with the columns, and then calls AddTile.
  Rows<float> ColumnCotangent(int64_t image, int first, int rows) {
    const void* stored = p_.y.At(p_.y.Start(image) + Index{first} * features_);
    if (widened_.data) routines_.sampling.read_rows(p_.y.dtype, stored, features_, rows, features_, widened_);
    cotangent_ = {
        {widened_.data ? widened_.data : static_cast<const float*>(stored), features_}, packed_cotangent_, kTileRows};
    product_.PackCotangent(cotangent_, 0, rows);
    product_.ColumnGradient(packed_kernel_, cotangent_, 0, rows, columns_);
    return columns_;
  }

  void AddTile(int rows, bool is_last) {
    product_.PackColumns(columns_, rows);
    for (int task = 0; task < product_.gradient_tasks(); ++task)
      product_.KernelGradient(task, cotangent_, columns_, rows, sums_, scratch_);
    if (++terms_ % kShortSum && !is_last) return;
    for (int tap = 0; tap < p_.sizes.taps; ++tap) {
      float* sums = sums_ + tap * tap_size_;
      double* totals = totals_ + TapStart(tap);
      for (Index i = 0; i < tap_size_; ++i) totals[i] += sums[i], sums[i] = 0;
    }
  }

 private:
  Index TapStart(int tap) const { return (Index{tap} * p_.channels + channel_) * features_; }

  void PackKernel(int channel) {
    channel_ = channel;
    const int64_t tap_bytes = tap_size_ * SizeOf(p_.kernel.dtype);
    char* const part = reinterpret_cast<char*>(sums_);  // They are not yet in use.
    for (int tap = 0; tap < p_.sizes.taps; ++tap)
      std::memcpy(part + tap * tap_bytes, p_.kernel.At(TapStart(tap)), tap_bytes);
    for (int task = 0; task < product_.pack_tasks(); ++task)
      product_.PackKernel(task, true, p_.kernel.dtype, part, packed_kernel_, scratch_);
  }

  const Problem& p_;
  const Routines<float> routines_;
  const Product<float>& product_;
  const Index features_, tap_size_;
  float *const sums_, *const packed_kernel_, *const packed_cotangent_, *const scratch_;
  const Rows<float> widened_;  // a half-precision cotangent
  Rows<float> columns_;
  Product<float>::Cotangent cotangent_{};
  int channel_ = -1, terms_ = 0;
  double* totals_ = nullptr;
};

}  // namespace jax_deform::cpu::planes
