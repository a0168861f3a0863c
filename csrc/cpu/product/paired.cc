// Products of bfloat16 factors, summed in float32. Two neighbours along the summed axis, called a pair, take the place
// of one float32. So each product is an ordinary matrix product whose summed axis is half as long.
#include "cpu/product/kinds.h"
#include "cpu/runtime/arena.h"

namespace jax_deform::cpu {
namespace {

Sizes Halved(Sizes sizes, int Sizes::* axis) {
  sizes.*axis /= 2;
  return sizes;
}

class PairedProduct final : public Product<float> {
 public:
  PairedProduct(const Sizes& sizes, const Routines<float>& routines, bool backward)
      : pairs_(*routines.instructions.pairs),
        features_(sizes.features),
        column_size_(sizes.column_size()),
        with_kernel_(MakeMatrixProductOfPairs(Halved(sizes, backward ? &Sizes::features : &Sizes::channels), routines)),
        over_pixels_(MakeMatrixProductOfPairs(sizes, routines)) {}

  const char* name() const override { return "paired"; }

  bool takes_bfloat16() const override { return true; }
  void Narrow(Rows<const float> columns, int rows, Rows<float> narrowed) const override {
    pairs_.pair_columns(columns, rows, column_size_, narrowed);
  }

  int64_t packed_kernel_size() const override { return with_kernel_->packed_kernel_size(); }
  int64_t packed_cotangent_size() const override { return over_pixels_->packed_cotangent_size() + 2 * RowSize(); }
  int64_t scratch_size() const override { return with_kernel_->scratch_size(); }

  int pack_tasks() const override { return with_kernel_->pack_tasks(); }

  // The backward pass sums over the outputs, which already lie in pairs in a bfloat16 kernel. So it copies them as
  // floats.
  void PackKernel(int task, bool backward, Dtype dtype, const void* kernel, float* packed,
                  float* scratch) const override {
    with_kernel_->PackKernel(task, backward, backward ? Dtype::kFloat32 : dtype, kernel, packed, scratch);
  }

  void Forward(const float* kernel, const Runs<float>& columns, int rows, Rows<float> y,
               float* scratch) const override {
    with_kernel_->Forward(kernel, columns, rows, y, scratch);
  }

  void PackCotangent(const Cotangent& dy, int first_row, int rows) const override {
    const Rows<const float> from = dy.plain.From(first_row);
    pairs_.pair_columns(from, rows, features_, OutputPairs(dy).From(first_row));
    pairs_.pair_rows(Dtype::kFloat32, from.data, from.stride, rows, features_, PixelPairs(dy).From(first_row / 2));
    over_pixels_->PackCotangent({PixelPairs(dy), dy.packed, dy.capacity}, first_row / 2, CeilDiv(rows, 2));
  }

  void ColumnGradient(const float* kernel, const Cotangent& dy, int first_row, int rows,
                      Rows<float> dcolumns) const override {
    with_kernel_->ColumnGradient(kernel, {OutputPairs(dy), nullptr, dy.capacity}, first_row, rows, dcolumns);
  }

  // Joins each two rows into one row of pairs, which is stored over the first of the two.
  void PackColumns(Rows<float> columns, int rows) const override {
    pairs_.pair_rows(Dtype::kFloat32, columns.data, columns.stride, rows, column_size_,
                     {columns.data, 2 * columns.stride});
  }

  int rows_per_term() const override { return 2 * over_pixels_->rows_per_term(); }
  void Divide(int threads) override { over_pixels_->Divide(threads); }
  int gradient_tasks() const override { return over_pixels_->gradient_tasks(); }

  void KernelGradient(int task, const Cotangent& dy, Rows<const float> columns, int rows, float* dkernel,
                      float* scratch) const override {
    over_pixels_->KernelGradient(task, {PixelPairs(dy), dy.packed, dy.capacity}, {columns.data, 2 * columns.stride},
                                 CeilDiv(rows, 2), dkernel, scratch);
  }

 private:
  // The packed cotangent has the panels for the kernel's gradient, then OutputPairs, and then PixelPairs.
  Index RowSize() const { return PaddedRow<float>(features_); }
  Rows<float> OutputPairs(const Cotangent& dy) const {
    return {dy.packed + over_pixels_->packed_cotangent_size() * dy.capacity, PaddedRow<float>(features_ / 2)};
  }
  Rows<float> PixelPairs(const Cotangent& dy) const {
    return {OutputPairs(dy).data + RowSize() * dy.capacity, RowSize()};
  }

  const PairRoutines& pairs_;
  const int features_, column_size_;
  const std::unique_ptr<Product<float>> with_kernel_, over_pixels_;
};

}  // namespace

bool RepaysPairing(const Sizes& sizes, bool backward) {
  constexpr int kLeastOutputs = 8;  // of a feature group, for each sample that is rounded
  const int inputs = sizes.channels / sizes.feature_groups, outputs = sizes.features / sizes.feature_groups;
  return (backward ? outputs : inputs) % 2 == 0 && outputs >= kLeastOutputs;
}

std::unique_ptr<Product<float>> MakePairedProduct(const Sizes& sizes, const Routines<float>& routines, bool backward) {
  return std::make_unique<PairedProduct>(sizes, routines, backward);
}

}  // namespace jax_deform::cpu
