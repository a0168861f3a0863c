// The product for depthwise layers, and for others whose feature groups have too few outputs to fill a vector. Its
// vectors run across all the input channels instead. It takes output r of every group at once, and sums each group's
// channels at the end. Padding the groups with zero weights would fill the vectors too, but would spread a NaN to other
// groups.
#include <algorithm>
#include <cmath>

#include "cpu/product/kinds.h"
#include "cpu/runtime/long_sum.h"

namespace jax_deform::cpu {
namespace {

constexpr int kTaskChannels = 64;   // the channels in one task of the kernel's gradient
constexpr int kGradientDepth = 32;  // pixels whose columns stay in the L1 cache while their lines are used up
constexpr int kForwardRows = 6;     // pixels whose terms stay in the L1 cache until they are summed

template <class T>
class ChannelProduct final : public Product<T> {
  using Cotangent = typename Product<T>::Cotangent;

 public:
  ChannelProduct(const Sizes& sizes, const Routines<T>& routines)
      : routines_(routines),
        taps_(sizes.taps),
        channels_(sizes.channels),
        features_(sizes.features),
        groups_(sizes.feature_groups),
        inputs_(channels_ / groups_),
        outputs_(features_ / groups_) {}

  const char* name() const override { return "channel"; }

  int64_t packed_kernel_size() const override { return int64_t{outputs_} * taps_ * channels_; }
  int64_t packed_cotangent_size() const override { return int64_t{outputs_} * channels_; }
  int64_t scratch_size() const override {
    return std::max({int64_t{features_}, int64_t{kForwardRows} * channels_, int64_t{taps_} * kTaskChannels});
  }

  int pack_tasks() const override { return taps_; }

  // Packs the kernel as [output of its group][tap][channel].
  void PackKernel(int tap, bool, Dtype dtype, const void* kernel, T* packed, T* scratch) const override {
    for (int input = 0; input < inputs_; ++input) {
      const int64_t element = KernelElement(tap, input, 0);
      routines_.conversions.read(dtype, static_cast<const char*>(kernel) + element * SizeOf(dtype), features_, scratch);
      for (int r = 0; r < outputs_; ++r) {
        T* to = packed + (Index{r} * taps_ + tap) * channels_ + input;
        for (int group = 0; group < groups_; ++group) to[group * inputs_] = scratch[group * outputs_ + r];
      }
    }
  }

  void Forward(const T* kernel, const Runs<T>& columns, int rows, Rows<T> y, T* scratch) const override {
    if (inputs_ == 1 && outputs_ == 1) return SumTaps(kernel, columns, rows, y);
    const Rows<T> terms{scratch, channels_};
    for (int first = 0; first < rows; first += kForwardRows) {
      const int count = std::min(kForwardRows, rows - first);
      for (int r = 0; r < outputs_; ++r) {
        SumTaps(kernel + Index{r} * taps_ * channels_, columns.From(first, 0, 0), count, terms);
        for (int i = 0; i < count; ++i) SumGroups(terms[i], y[first + i] + r);
      }
    }
  }

  // Packs the cotangent as [row][output of its group][channel], which repeats each group's value for all its channels.
  void PackCotangent(const Cotangent& dy, int first_row, int rows) const override {
    for (int row = first_row; row < first_row + rows; ++row) {
      const T* from = dy.plain[row];
      T* to = dy.packed + row * packed_cotangent_size();
      if (inputs_ == 1 && outputs_ == 1) {
        std::copy_n(from, channels_, to);
        continue;
      }
      for (int r = 0; r < outputs_; ++r, to += channels_) {
        for (int input = 0; input < inputs_; ++input) {
          for (int group = 0; group < groups_; ++group) to[group * inputs_ + input] = from[group * outputs_ + r];
        }
      }
    }
  }

  void ColumnGradient(const T* kernel, const Cotangent& dy, int first_row, int rows, Rows<T> dcolumns) const override {
    const Runs<T> weights{kernel, channels_, Index{taps_} * channels_};
    for (int row = first_row; row < first_row + rows; ++row) {
      const Rows<const T> cotangent{dy.packed + row * packed_cotangent_size(), channels_};
      routines_.products.multiply_lanes({weights, cotangent, {dcolumns[row], channels_}, taps_, channels_, outputs_});
    }
  }

  int gradient_tasks() const override { return CeilDiv(channels_, kTaskChannels) * outputs_; }

  void KernelGradient(int task, const Cotangent& dy, Rows<const T> columns, int rows, T* dkernel,
                      T* scratch) const override {
    const int r = task % outputs_, begin = task / outputs_ * kTaskChannels;
    const int width = std::min(kTaskChannels, channels_ - begin);
    const Rows<const T> cotangent{dy.packed + Index{r} * channels_ + begin, packed_cotangent_size()};
    const Rows<T> total{scratch, width};
    for (int term = 0; term < rows; term += kRowsPerTerm) {
      for (int first = term; first < std::min(term + kRowsPerTerm, rows); first += kGradientDepth) {
        const Runs<T> taps{columns[first] + begin, channels_, columns.stride};
        const int depth = std::min(kGradientDepth, rows - first);
        routines_.products.multiply_lanes({taps, cotangent.From(first), total, taps_, width, depth, first > term});
      }
      if (inputs_ == 1 && outputs_ == 1) {
        routines_.products.add(total, taps_, width, {dkernel + begin, features_});
        continue;
      }
      for (int j = 0; j < width; ++j) {
        const int group = (begin + j) / inputs_, input = (begin + j) % inputs_;
        for (int tap = 0; tap < taps_; ++tap) dkernel[KernelElement(tap, input, group * outputs_ + r)] += total[tap][j];
      }
    }
  }

 private:
  int64_t KernelElement(int tap, int input, int feature) const {
    return (int64_t{tap} * inputs_ + input) * features_ + feature;
  }

  void SumTaps(const T* kernel, const Runs<T>& columns, int rows, Rows<T> sums) const {
    const Rows<const T> weights{kernel, channels_};
    for (int tap = 0; tap < taps_; tap += kShortSum) {
      routines_.products.multiply_lanes({columns.From(0, tap, 0), weights.From(tap), sums, rows, channels_,
                                         std::min(kShortSum, taps_ - tap), tap > 0});
    }
  }

  // Writes each group's sum to every `outputs_`-th element of `y`. Adding neighbours in pairs vectorises.
  void SumGroups(T* terms, T* y) const {
    int width = inputs_;
    for (; width % 2 == 0; width /= 2) {
      for (Index i = 0; i < Index{groups_} * width / 2; ++i) terms[i] = terms[2 * i] + terms[2 * i + 1];
    }
    for (Index group = 0; group < groups_; ++group) {
      T sum = terms[group * width];
      for (int i = 1; i < width; ++i) sum += terms[group * width + i];
      y[group * outputs_] = sum;
    }
  }

  const Routines<T> routines_;
  const int taps_, channels_, features_, groups_;
  const int inputs_, outputs_;  // of one group
};

}  // namespace

// The constants are fitted to timings. Summing the groups and repeating the cotangent gain little from wider vectors.
double ChannelProductCost(const Sizes& sizes, int lanes, bool backward) {
  const int outputs = sizes.features / sizes.feature_groups;
  if (outputs > kShortSum) return INFINITY;  // ColumnGradient would sum too many terms in float32.
  const double vectors = 1.0 * sizes.taps * (sizes.channels / lanes + __builtin_popcount(sizes.channels % lanes));
  const double products = (backward ? 3 : 0.8) * vectors;
  const double shuffles = backward ? 30 + 3.5 * sizes.channels : 20 + 2.0 * (sizes.channels + sizes.feature_groups);
  return sizes.depthwise() ? products : outputs * (products + shuffles);
}

template <class T>
std::unique_ptr<Product<T>> MakeChannelProduct(const Sizes& sizes, const Routines<T>& routines) {
  return std::make_unique<ChannelProduct<T>>(sizes, routines);
}

template std::unique_ptr<Product<float>> MakeChannelProduct(const Sizes&, const Routines<float>&);
template std::unique_ptr<Product<double>> MakeChannelProduct(const Sizes&, const Routines<double>&);

}  // namespace jax_deform::cpu
