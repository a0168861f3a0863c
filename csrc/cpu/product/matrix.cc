// One matrix product for each feature group, with vectors across the result's columns. A panel is a share of the second
// factor that is packed to stay in the L1 cache while all the rows of the first factor go by.
#include <algorithm>
#include <utility>

#include "cpu/product/kinds.h"
#include "cpu/runtime/arena.h"
#include "cpu/runtime/long_sum.h"

namespace jax_deform::cpu {
namespace {

// How many output pixels the kernel's gradient sums at a time. Each pixel lies a whole row of the columns after the
// last, so each takes a cache line of its own.
constexpr int kGradientDepth = kRowsPerTerm;
// How many rows of the kernel one task takes. Packing takes whole panels. The gradient's tasks are small, so that the
// threads finish each slab at the same time.
constexpr int kPackRows = 64, kGradientRows = 48;
constexpr int kLeastGradientSize = 4096;  // elements of a grouped kernel in one task

const ProductRoutines<float>& ProductsOf(const Routines<float>& routines, const PairRoutines* pairs) {
  return pairs ? pairs->products : routines.products;
}
const ProductRoutines<double>& ProductsOf(const Routines<double>& routines, const PairRoutines*) {
  return routines.products;
}

template <class T>
class MatrixProduct final : public Product<T> {
  using Cotangent = typename Product<T>::Cotangent;

 public:
  MatrixProduct(const Sizes& sizes, const Routines<T>& routines, const PairRoutines* pairs = nullptr)
      : conversions_(routines.conversions),
        products_(ProductsOf(routines, pairs)),
        pairs_(pairs),
        taps_(sizes.taps),
        channels_(sizes.channels),
        features_(sizes.features),
        groups_(sizes.feature_groups),
        inputs_(channels_ / groups_),
        outputs_(features_ / groups_),
        padded_outputs_(products_.Padded(outputs_)),
        sections_(groups_ == 1 ? 1 : taps_),
        section_length_(groups_ == 1 ? sizes.column_size() : inputs_),
        block_taps_(EvenShare(taps_, MostDepth() / inputs_)),
        block_inputs_(EvenShare(inputs_, MostDepth())),
        large_(packed_kernel_size() * sizeof(T) > (512 << 10)) {}

  const char* name() const override { return "matrix"; }

  int64_t packed_kernel_size() const override {
    return int64_t{groups_} * sections_ *
           std::max(section_length_ * padded_outputs_, products_.Padded(section_length_) * outputs_);
  }
  int64_t packed_cotangent_size() const override { return groups_ * padded_outputs_; }
  int64_t scratch_size() const override { return products_.panel_width * products_.panel_depth; }

  int pack_tasks() const override { return Shares(kPackRows); }

  void PackKernel(int task, bool backward, Dtype dtype, const void* kernel, T* packed, T* scratch) const override {
    const Share share = ShareOf(task, kPackRows);
    const auto read = [&](int row, int rows, int output, int count) {
      const char* first = static_cast<const char*>(kernel) + (KernelElement(share, row) + output) * SizeOf(dtype);
      if constexpr (std::is_same_v<T, float>) {
        if (pairs_ && !backward) {
          first += RowStart(share, row) * SizeOf(dtype);
          pairs_->pair_rows(dtype, first, features_, 2 * rows, count, {scratch, count});
          return Rows<const T>{scratch, count};
        }
      }
      if (dtype == kDtypeOf<T>) return Rows<const T>{reinterpret_cast<const T*>(first), features_};
      for (Index i = 0; i < rows; ++i) {
        conversions_.read(dtype, first + i * features_ * SizeOf(dtype), count, scratch + i * count);
      }
      return Rows<const T>{scratch, count};
    };
    backward ? PackTransposed(share, read, packed) : PackStraight(share, read, packed);
  }

  void Forward(const T* kernel, const Runs<T>& columns, int rows, Rows<T> y, T*) const override {
    const bool adjacent = !columns.table && columns.run == inputs_;
    for (int group = 0; group < groups_; ++group) {
      for (int tap = 0; tap < taps_; tap += block_taps_) {
        for (int input = 0; input < inputs_; input += block_inputs_) {
          const int taps = std::min(block_taps_, taps_ - tap), inputs = std::min(block_inputs_, inputs_ - input);
          const int runs = adjacent ? 1 : taps, depth = adjacent ? taps * inputs : inputs;
          const Runs<T> a = columns.From(0, tap, group * inputs_ + input);
          ForEachPanel(0, outputs_, [&](int output, int width) {
            const Index size = taps * inputs * products_.Padded(width);
            const Rows<T> c{y.data + group * outputs_ + output, y.stride};
            const Prefetch later = NextPanel(kernel + size, size, rows);
            products_.multiply_panel({a, 1, kernel, c, rows, width, runs, depth, tap > 0 || input > 0, later});
            kernel += size;
          });
        }
      }
    }
  }

  void PackCotangent(const Cotangent& dy, int first_row, int rows) const override {
    for (int group = 0; group < groups_; ++group) {
      ForEachPanel(0, outputs_, [&](int output, int width) {
        const Rows<const T> from{dy.plain[first_row] + group * outputs_ + output, dy.plain.stride};
        PackPanel(from, rows, width, CotangentPanel(dy, group, output) + first_row * products_.Padded(width));
      });
    }
  }

  void ColumnGradient(const T* kernel, const Cotangent& dy, int first_row, int rows, Rows<T> dcolumns) const override {
    const int most = EvenShare(outputs_, products_.panel_depth);
    for (int section = 0; section < sections_; ++section) {
      for (int group = 0; group < groups_; ++group) {
        ForEachPanel(0, section_length_, [&](int row, int width) {
          for (int output = 0; output < outputs_; output += most) {
            const int depth = std::min(most, outputs_ - output);
            const Runs<T> a{dy.plain[first_row] + group * outputs_ + output, dy.plain.stride, 0};
            const Rows<T> c{dcolumns[first_row] + Column(group, section) + row, dcolumns.stride};
            const Index size = depth * products_.Padded(width);
            const Prefetch next_columns{c.data + width, c.stride * Index{sizeof(T)}, 1, rows, true};
            const Prefetch later =
                large_ && outputs_ > kGradientDepth ? NextPanel(kernel + size, size, rows) : next_columns;
            products_.multiply_panel({a, 1, kernel, c, rows, width, 1, depth, output > 0, later});
            kernel += size;
          }
        });
      }
    }
  }

  void Divide(int threads) override {
    while (gradient_rows_ > kGradientRows / 4 && gradient_tasks() < 2 * threads) gradient_rows_ /= 2;
  }

  int gradient_tasks() const override { return CeilDiv(Shares(gradient_rows_), SharesPerTask()); }

  void KernelGradient(int task, const Cotangent& dy, Rows<const T> columns, int rows, T* dkernel, T*) const override {
    const int begin = task * SharesPerTask(), end = std::min(begin + SharesPerTask(), Shares(gradient_rows_));
    for (int share = begin; share < end; ++share)
      AddGradient(ShareOf(share, gradient_rows_), dy, columns, rows, dkernel);
  }

 private:
  // A section is some consecutive rows of one feature group's kernel that meet adjacent columns. With one feature
  // group, that is the whole kernel, and otherwise one tap's rows. A share is one task's rows of a section.
  struct Share {
    int group, section, begin, end;
  };

  // A narrow panel can be deeper and still fit the cache.
  int MostDepth() const {
    const Index width = std::min<Index>(padded_outputs_, products_.panel_width);
    return static_cast<int>(std::min<Index>(products_.panel_depth * products_.panel_width / width, kShortSum));
  }

  int Shares(int rows) const { return groups_ * sections_ * CeilDiv(section_length_, rows); }

  // Several narrow groups share a task. That repays the cost of taking a task, and keeps two threads from writing to
  // neighbouring cache lines.
  int SharesPerTask() const {
    const Index share_size = std::min(gradient_rows_, section_length_) * padded_outputs_;
    return groups_ == 1 ? 1 : static_cast<int>(CeilDiv<Index>(kLeastGradientSize, share_size));
  }

  Share ShareOf(int task, int rows) const {
    const int per_section = CeilDiv(section_length_, rows), begin = task % per_section * rows,
              section = task / per_section;
    return {section % groups_, section / groups_, begin, std::min(begin + rows, section_length_)};
  }

  // Prefetches the next panel of a large kernel. A small kernel is in the L2 cache already.
  Prefetch NextPanel(const T* panel, Index size, int rows) const {
    const int lines = large_ ? static_cast<int>(size * sizeof(T) / kCacheLine) : 0;
    return {panel, kCacheLine, large_ ? CeilDiv(lines, rows) : 0, lines};
  }

  Index Column(int group, int section) const { return Index{section} * channels_ + group * section_length_; }

  int64_t RowStart(const Share& share, int row) const {
    return (int64_t{share.section} * section_length_ + row) * features_;
  }
  int64_t KernelElement(const Share& share, int row) const { return RowStart(share, row) + share.group * outputs_; }

  T* CotangentPanel(const Cotangent& dy, int group, int output) const {
    return dy.packed + (group * padded_outputs_ + output) * dy.capacity;
  }

  template <class Body>
  void ForEachPanel(int begin, int end, const Body& body) const {
    for (; begin < end; begin += products_.panel_width) body(begin, std::min(products_.panel_width, end - begin));
  }

  void AddGradient(const Share& share, const Cotangent& dy, Rows<const T> columns, int rows, T* dkernel) const {
    const int height = share.end - share.begin;
    for (int first = 0; first < rows; first += kGradientDepth) {
      const T* const block = columns[first] + Column(share.group, share.section) + share.begin;
      // Each panel's product fetches one line of each row of the next block of columns.
      const int next_rows = std::min(kGradientDepth, rows - first - kGradientDepth);
      int fetched = 0;
      const auto next_line = [&] {
        if (next_rows <= 0 || fetched >= height) return Prefetch{};
        const T* line =
            block + kGradientDepth * columns.stride + std::exchange(fetched, fetched + kCacheLine / sizeof(T));
        return Prefetch{line, columns.stride * Index{sizeof(T)}, CeilDiv(next_rows, height), next_rows, true};
      };
      ForEachPanel(0, outputs_, [&](int output, int width) {
        const T* panel = CotangentPanel(dy, share.group, output) + first * products_.Padded(width);
        const Rows<T> sums{dkernel + KernelElement(share, share.begin) + output, features_};
        const int depth = std::min(kGradientDepth, rows - first);
        products_.multiply_panel(
            {{block, 1, 0}, columns.stride, panel, sums, height, width, 1, depth, true, next_line()});
      });
    }
  }

  // Zeroes a panel that has padding. Stale values there would reach no result, but could be subnormal, which is slow.
  Rows<T> BlankPanel(T* panel, int rows, int width) const {
    const Index padded = products_.Padded(width);
    if (padded > width) std::fill_n(panel, rows * padded, T{0});
    return {panel, padded};
  }

  void PackPanel(Rows<const T> from, int rows, int width, T* panel) const {
    products_.copy({from.data, from.stride, 0}, rows, width, BlankPanel(panel, rows, width));
  }

  // Packs the kernel as [group][block of the summed axis][panel][row][output], the order in which Forward reads it.
  template <class Read>
  void PackStraight(const Share& share, const Read& read, T* packed) const {
    constexpr int kStreams = 8;  // rows of the kernel that the processor fetches ahead at once
    for (int row = share.begin, rows; row < share.end; row += rows) {
      const int place = share.section * section_length_ + row;
      const int tap = place / inputs_ / block_taps_ * block_taps_,
                input = place % inputs_ / block_inputs_ * block_inputs_;
      const int first = tap * inputs_ + input;
      const int depth = std::min(block_taps_, taps_ - tap) * std::min(block_inputs_, inputs_ - input);
      T* block = packed + (int64_t{share.group} * taps_ * inputs_ + first) * padded_outputs_;
      rows = std::min({kStreams, share.end - row, first + depth - place});
      ForEachPanel(0, outputs_, [&](int output, int width) {
        T* to = block + Index{output} * depth + (place - first) * products_.Padded(width);
        PackPanel(read(row, rows, output, width), rows, width, to);
      });
    }
  }

  // Packs the kernel as [section][group][panel][output][row], the order in which ColumnGradient reads it.
  template <class Read>
  void PackTransposed(const Share& share, const Read& read, T* packed) const {
    T* section =
        packed + (int64_t{share.section} * groups_ + share.group) * products_.Padded(section_length_) * outputs_;
    ForEachPanel(share.begin, share.end, [&](int row, int width) {
      for (int output = 0; output < outputs_; output += products_.panel_depth) {
        const int count = std::min(products_.panel_depth, outputs_ - output);
        T* to = section + int64_t{row} * outputs_ + output * products_.Padded(width);
        products_.transpose(read(row, width, output, count), width, count, BlankPanel(to, count, width));
      }
    });
  }

  const ConversionRoutines<T>& conversions_;
  const ProductRoutines<T>& products_;
  const PairRoutines* const pairs_;  // Null unless the factors are pairs. Each packed row is then two of the kernel's.
  const int taps_, channels_, features_, groups_;
  const int inputs_, outputs_;  // of one group
  const Index padded_outputs_;
  const int sections_, section_length_;
  const int block_taps_, block_inputs_;  // A block of Forward's reduction is several whole taps, or part of one.
  const bool large_;
  int gradient_rows_ = kGradientRows;
};

}  // namespace

// The constants are fitted to timings of narrow layers. Only the number of vectors depends on the instruction set.
double MatrixProductCost(const Sizes& sizes, int lanes, bool backward) {
  constexpr double kRunCost = 2, kBlockCost = 5, kPartialStoreCost = 8, kSectionCost = 8;
  // The cycles for one row to take one step along the summed axis. A single vector is bound by its loads.
  const auto step = [&](int columns) { return std::max(0.7, 0.5 * CeilDiv(columns, lanes)); };
  const auto store = [&](int columns) { return columns % lanes ? kPartialStoreCost : 0; };
  const int groups = sizes.feature_groups, outputs = sizes.features / groups;
  const int sections = groups == 1 ? 1 : sizes.taps, length = sizes.column_size() / groups / sections;
  if (!backward) return groups * (sections * (kRunCost + length * step(outputs)) + store(outputs));
  const double columns = kBlockCost * CeilDiv(length, 2 * lanes) + outputs * step(length) + store(length);
  return 1.0 * groups * sections * (columns + kSectionCost + RoundUp(length, 8) * step(outputs));
}

template <class T>
std::unique_ptr<Product<T>> MakeMatrixProduct(const Sizes& sizes, const Routines<T>& routines) {
  return std::make_unique<MatrixProduct<T>>(sizes, routines);
}

std::unique_ptr<Product<float>> MakeMatrixProductOfPairs(const Sizes& sizes, const Routines<float>& routines) {
  return std::make_unique<MatrixProduct<float>>(sizes, routines, routines.instructions.pairs);
}

template std::unique_ptr<Product<float>> MakeMatrixProduct(const Sizes&, const Routines<float>&);
template std::unique_ptr<Product<double>> MakeMatrixProduct(const Sizes&, const Routines<double>&);

}  // namespace jax_deform::cpu
