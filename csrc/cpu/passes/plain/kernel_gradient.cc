// A plain convolution's dkernel and dbias. The output pixels are cut into waves, each wave into shares, and the kernel
// into parts. Each task sums one part over one share, and then the shares are added in order. The cuts depend on shapes
// alone, and so do the bits.
//
// A part is summed transposed, with vectors across its taps and inputs: predictors have odd numbers of outputs.
#include "cpu/pass.h"
#include "cpu/product/product.h"
#include "cpu/runtime/long_sum.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/window.h"

namespace jax_deform::cpu {
namespace plain {
namespace {

constexpr int64_t kSharesBudget = 2 << 20;  // for the sums of all shares, unless one share's take more

// A share is summed block by block. It must repay adding its sums to the others', and stay a short sum of blocks.
constexpr int kBlockRows = 128, kLeastShareRows = 512, kMostShareRows = 4096, kMostShares = 64;
// A depthwise block's rows are used up this many at a time, while they are in the L1 cache.
constexpr int kDepthwiseRows = 32;
static_assert(kBlockRows <= kShortSum && kMostShareRows / kDepthwiseRows <= kShortSum);

// A part repays copying its pixels and its cotangent, and its sums stay in the L2 cache.
constexpr int kPartInputs = 64, kPartColumns = 192, kPartOutputs = 224;
constexpr int kPartDepthwiseChannels = 128, kPartDepthwiseTaps = 12;

// An axis of the kernel in equal pieces.
struct Cut {
  int size, piece;

  Cut(int size, int most) : size(size), piece(EvenShare(size, most)) {}
  int pieces() const { return CeilDiv(size, piece); }

  // Takes the last digit off `number`.
  Range Take(int& number) const {
    const int first = number % pieces() * piece;
    number /= pieces();
    return {first, std::min(piece, size - first)};
  }
};

template <class T>
class KernelGradient {
 public:
  // A depthwise kernel is cut as one group with one output, since its cotangent is in the lanes too.
  KernelGradient(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(problem),
        routines_{instructions},
        window_(p_.geometry),
        depthwise_(p_.sizes.depthwise()),
        groups_(depthwise_ ? 1 : p_.sizes.feature_groups),
        inputs_(p_.channels / groups_, depthwise_ ? kPartDepthwiseChannels : kPartInputs),
        taps_(p_.sizes.taps, depthwise_ ? kPartDepthwiseTaps : kPartColumns / inputs_.piece),
        outputs_(depthwise_ ? 1 : p_.sizes.features / groups_, kPartOutputs),
        parts_(groups_ * inputs_.pieces() * taps_.pieces() * outputs_.pieces()),
        part_features_(depthwise_ ? inputs_.piece : outputs_.piece),
        sums_stride_(PaddedRow<T>(taps_.piece * inputs_.piece)),
        part_size_(outputs_.piece * sums_stride_ + PaddedRow<T>(part_features_)),
        run_pixels_(p_.run_pixels()),
        shares_(Shares()),
        waves_(CeilDiv<int64_t>(run_pixels_, shares_ * kMostShareRows)),
        sums_(arena.Take<T>(shares_ * parts_ * part_size_)),
        dkernel_(p_.dkernel.size(), waves_, arena),
        dbias_(p_.dbias.size(), p_.dbias ? waves_ * (p_.dkernel.examples / p_.dbias.examples) : 0, arena),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return depthwise_ ? "channel" : "matrix"; }

  bool Run(Team& team) {
    Clear(team, p_.dkernel), Clear(team, p_.dbias);
    dkernel_.Begin(p_.dkernel.data, team), dbias_.Begin(p_.dbias.data, team);
    for (int64_t image = 0; image < p_.images; image += p_.run_length) {
      for (int64_t wave = 0; wave < waves_; ++wave) {
        team.Run(shares_ * parts_, [&](int task, int worker) {
          const int64_t share = wave * shares_ + task / parts_, first = image * p_.geometry.output_pixels;
          SumShare(PartOf(task % parts_), first + ShareStart(share), first + ShareStart(share + 1),
                   sums_ + task * part_size_, workers_[worker]);
        });
        team.Run(parts_, [&](int part, int worker) { AddShares(part, image, workers_[worker]); });
      }
    }
    dkernel_.End(p_.dkernel.size(), team), dbias_.End(p_.dbias.size(), team);
    return true;
  }

 private:
  // A part's sums are laid out as [output][tap][input], followed by the bias's.
  struct Part {
    Range taps, inputs, outputs;
    Range channels, features;  // of x and of the cotangent
    bool has_bias;

    int columns() const { return taps.count * inputs.count; }
  };

  struct Worker {
    WindowReader<T> reader;
    T *cotangent, *panel;
  };

  // A power of two, which most numbers of threads divide.
  int Shares() const {
    const int64_t fitting = kSharesBudget / (parts_ * part_size_ * sizeof(T));
    int shares = 1;
    while (2 * shares <= std::min<int64_t>({fitting, run_pixels_ / kLeastShareRows, kMostShares})) shares *= 2;
    return shares;
  }

  int64_t ShareStart(int64_t share) const {
    const int64_t shares = waves_ * shares_;
    return share * (run_pixels_ / shares) + std::min(share, run_pixels_ % shares);
  }

  Part PartOf(int number) const {
    const Range taps = taps_.Take(number), inputs = inputs_.Take(number), outputs = outputs_.Take(number);
    const Range channels{number * inputs_.size + inputs.first, inputs.count};
    const Range features = depthwise_ ? channels : Range{number * outputs_.size + outputs.first, outputs.count};
    return {taps,     inputs,   outputs,
            channels, features, p_.dbias && taps.first == 0 && (depthwise_ || inputs.first == 0)};
  }

  T* BiasSums(T* sums) const { return sums + outputs_.piece * sums_stride_; }

  Worker TakeWorker(Arena& arena) const {
    const int rows = static_cast<int>(std::min<int64_t>(kBlockRows, run_pixels_));
    const int panel =
        std::max(rows * routines_.products.panel_width, std::min(kPartInputs, inputs_.piece) * part_features_);
    return {{p_.x, p_.channels, rows, taps_.piece, inputs_.piece, routines_, arena},
            arena.Take<T>(rows * PaddedRow<T>(part_features_)),
            arena.Take<T>(panel)};
  }

  void SumShare(const Part& part, int64_t begin, int64_t end, T* sums, const Worker& worker) const {
    std::fill_n(sums, part_size_, T{0});
    const int most = EvenShare(static_cast<int>(end - begin), kBlockRows);
    for (; begin < end; begin += most) {
      const int rows = static_cast<int>(std::min<int64_t>(most, end - begin));
      const Runs<T> pixels = worker.reader.Read(window_, begin, rows, part.taps, part.channels);
      const Rows<const T> cotangent = ReadCotangent(part.features, begin, rows, worker.cotangent);
      if (depthwise_) {
        AddDepthwise(part, pixels, cotangent, rows, sums);
      } else {
        AddPanels(part, pixels, cotangent, rows, sums, worker.panel);
      }
      if (part.has_bias) {
        std::fill_n(worker.panel, part.features.count, T{0});
        routines_.products.add(cotangent, rows, part.features.count, {worker.panel, 0});
        routines_.products.add({worker.panel, 0}, 1, part.features.count, {BiasSums(sums), 0});
      }
    }
  }

  Rows<const T> ReadCotangent(Range features, int64_t begin, int rows, T* scratch) const {
    const int64_t pixels = p_.geometry.output_pixels, all = p_.sizes.features;
    const Rows<T> to{scratch, PaddedRow<T>(features.count)};
    for (int64_t row = 0, count; row < rows; row += count) {
      const int64_t pixel = (begin + row) % pixels;
      const int64_t start = p_.y.Start((begin + row) / pixels) + pixel * all + features.first;
      count = std::min(rows - row, pixels - pixel);
      routines_.sampling.read_rows(p_.y.dtype, p_.y.At(start), all, count, features.count, to.From(row));
    }
    return to;
  }

  void AddDepthwise(const Part& part, const Runs<T>& pixels, Rows<const T> cotangent, int rows, T* sums) const {
    for (int first = 0; first < rows; first += kDepthwiseRows) {
      const Runs<T> taps = pixels.From(first, 0, 0).Transposed();
      const int width = part.inputs.count, depth = std::min(kDepthwiseRows, rows - first);
      routines_.products.multiply_lanes(
          {taps, cotangent.From(first), {sums, width}, part.taps.count, width, depth, true});
    }
  }

  void AddPanels(const Part& part, const Runs<T>& pixels, Rows<const T> cotangent, int rows, T* sums, T* panel) const {
    const ProductRoutines<T>& products = routines_.products;
    for (int first = 0; first < part.columns(); first += products.panel_width) {
      const int width = std::min(products.panel_width, part.columns() - first);
      const Index padded = products.Padded(width);
      if (padded > width) std::fill_n(panel, rows * padded, T{0});
      for (int done = 0, count; done < width; done += count) {
        const int tap = (first + done) / part.inputs.count, input = (first + done) % part.inputs.count;
        count = std::min(width - done, part.inputs.count - input);
        products.copy(pixels.From(0, tap, input), rows, count, {panel + done, padded});
      }
      const Runs<T> a{cotangent.data, 1, 0};
      const Rows<T> c{sums + first, sums_stride_};
      const Prefetch later = NextBlock(part, pixels, rows, first);
      products.multiply_panel({a, cotangent.stride, panel, c, part.outputs.count, width, 1, rows, true, later});
    }
  }

  // The last tap's panels fetch what they will probably need for the next block. The other taps mostly find it there.
  Prefetch NextBlock(const Part& part, const Runs<T>& pixels, int rows, int column) const {
    const int input = column - (part.columns() - part.inputs.count), middle = rows / 2;
    if (input < 0 || !Holds<T>(p_.x)) return {};
    const Index stride = Index{window_.axes[kMaxRank - 1].stride} * p_.channels * sizeof(T);
    const auto pixel = reinterpret_cast<uintptr_t>(*pixels.From(middle, part.taps.count - 1, 0).table);
    return {reinterpret_cast<const void*>(pixel + (rows - middle) * stride + input * sizeof(T)), stride,
            CeilDiv(rows, part.outputs.count), rows};
  }

  void AddShares(int number, int64_t image, const Worker& worker) const {
    const Part part = PartOf(number);
    T* sums = sums_ + number * part_size_;
    if (shares_ > 1) {
      const Rows<const T> others{sums + parts_ * part_size_, parts_ * part_size_};
      routines_.products.add(others, shares_ - 1, static_cast<int>(part_size_), {sums, 0});
    }
    const int64_t features = p_.sizes.features, inputs = p_.channels / p_.sizes.feature_groups;
    for (int tap = 0; tap < part.taps.count; ++tap) {
      const int64_t start = p_.dkernel.Start(image) + (part.taps.first + tap) * inputs * features + part.features.first;
      const T* tap_sums = sums + tap * part.inputs.count;
      if (depthwise_) {
        dkernel_.Add(start, tap_sums, part.features.count);
        continue;
      }
      const Rows<T> terms{worker.panel, part.outputs.count};
      routines_.products.transpose({tap_sums, sums_stride_}, part.outputs.count, part.inputs.count, terms);
      for (int i = 0; i < part.inputs.count; ++i) {
        dkernel_.Add(start + (part.inputs.first + i) * features, terms[i], part.outputs.count);
      }
    }
    if (part.has_bias) dbias_.Add(p_.dbias.Start(image) + part.features.first, BiasSums(sums), part.features.count);
  }

  const Problem& p_;
  const Routines<T> routines_;
  const Window window_;
  const bool depthwise_;
  const int groups_;
  const Cut inputs_, taps_, outputs_;
  const int parts_, part_features_;
  const Index sums_stride_, part_size_;
  const int64_t run_pixels_;
  const int shares_;
  const int64_t waves_;
  T* const sums_;  // [share][part]
  LongSum<T> dkernel_, dbias_;
  std::vector<Worker> workers_;
};

Results Takes(const Problem& p, const InstructionSet&) {
  // Narrower groups would each pay for a table of their own.
  constexpr int kLeastGroupInputs = 8;
  if (!p.plain() || !p.dkernel) return 0;
  const Sizes& sizes = p.sizes;
  const bool wide = sizes.feature_groups == 1 || sizes.channels / sizes.feature_groups >= kLeastGroupInputs;
  const bool one_bias_a_kernel = std::all_of(p.dbias.terms, p.dbias.terms + p.dbias.term_count,
                                             [&](const Operand::Term& term) { return term.divisor >= p.run_length; });
  return one_bias_a_kernel && (wide || sizes.depthwise()) ? kDkernel | kDbias : 0;
}

}  // namespace
}  // namespace plain

extern constexpr Pass kPlainKernelGradient =
    PassOf<plain::KernelGradient<float>, plain::KernelGradient<double>>::Named("plain", plain::Takes);

}  // namespace jax_deform::cpu
