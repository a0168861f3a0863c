// A plain convolution's dkernel and dbias. The output pixels are cut into waves, which run one after another, and each
// wave into shares. The kernel is cut into sections. Each task sums one section over one share, and then the shares'
// sums are added in order. The cuts depend on the shapes alone, so the bits do not depend on the threads.
//
// A section is summed as its transpose, with vectors across its taps and inputs, because a predictor seldom has whole
// vectors of outputs.
#include "cpu/algorithm.h"
#include "cpu/product/product.h"
#include "cpu/runtime/long_sum.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/window.h"

namespace jax_deform::cpu {
namespace plain {
namespace {

constexpr int64_t kSharesBudget = 2 << 20;  // for the sums of all shares, unless one share's take more

// A share is summed in blocks of rows. It must be long enough to repay adding its sums to the other shares', and have
// few enough blocks for a float32 sum.
constexpr int kBlockRows = 128, kLeastShareRows = 512, kMostShareRows = 4096, kMostShares = 64;
// A depthwise block's rows are used up this many at a time, while they are in the L1 cache.
constexpr int kDepthwiseRows = 32;
static_assert(kBlockRows <= kShortSum && kMostShareRows / kDepthwiseRows <= kShortSum);

// A section must be large enough to repay copying its pixels and its cotangent, and small enough for its sums to stay
// in the L2 cache.
constexpr int kSectionInputs = 64, kSectionColumns = 192, kSectionOutputs = 224;
constexpr int kSectionDepthwiseChannels = 128, kSectionDepthwiseTaps = 12;

// An axis of the kernel in equal pieces.
struct Cut {
  int size, piece;

  Cut(int size, int most) : size(size), piece(EvenShare(size, most)) {}
  int pieces() const { return CeilDiv(size, piece); }

  // A section's number has a digit for each axis. This removes this axis's digit from `number`, and returns that piece.
  Range Take(int& number) const {
    const int first = number % pieces() * piece;
    number /= pieces();
    return {first, std::min(piece, size - first)};
  }
};

template <class T>
class KernelGradient {
 public:
  // A depthwise kernel is cut as if it were one group with one output, because its vectors run across the cotangent's
  // channels too.
  KernelGradient(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(problem),
        routines_{instructions},
        window_(p_.geometry),
        depthwise_(p_.sizes.depthwise()),
        groups_(depthwise_ ? 1 : p_.sizes.feature_groups),
        inputs_(p_.channels / groups_, depthwise_ ? kSectionDepthwiseChannels : kSectionInputs),
        taps_(p_.sizes.taps, depthwise_ ? kSectionDepthwiseTaps : kSectionColumns / inputs_.piece),
        outputs_(depthwise_ ? 1 : p_.sizes.features / groups_, kSectionOutputs),
        sections_(groups_ * inputs_.pieces() * taps_.pieces() * outputs_.pieces()),
        section_features_(depthwise_ ? inputs_.piece : outputs_.piece),
        sums_stride_(PaddedRow<T>(taps_.piece * inputs_.piece)),
        section_size_(outputs_.piece * sums_stride_ + PaddedRow<T>(section_features_)),
        run_pixels_(p_.run_pixels()),
        shares_(Shares()),
        waves_(CeilDiv<int64_t>(run_pixels_, shares_ * kMostShareRows)),
        sums_(arena.Take<T>(shares_ * sections_ * section_size_)),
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
        team.Run(shares_ * sections_, [&](int task, int worker) {
          const int64_t share = wave * shares_ + task / sections_, first = image * p_.geometry.output_pixels;
          SumShare(SectionOf(task % sections_), first + ShareStart(share), first + ShareStart(share + 1),
                   sums_ + task * section_size_, workers_[worker]);
        });
        team.Run(sections_, [&](int section, int worker) { AddShares(section, image, workers_[worker]); });
      }
    }
    dkernel_.End(p_.dkernel.size(), team), dbias_.End(p_.dbias.size(), team);
    return true;
  }

 private:
  // A section's sums are laid out as [output][tap][input], followed by the bias's.
  struct Section {
    Range taps, inputs, outputs;
    Range channels, features;  // of x and of the cotangent
    bool has_bias;

    int columns() const { return taps.count * inputs.count; }
  };

  struct Worker {
    WindowReader<T> reader;
    T *cotangent, *panel;
  };

  // The number of shares is a power of two, so that most numbers of threads divide it.
  int Shares() const {
    const int64_t fitting = kSharesBudget / (sections_ * section_size_ * sizeof(T));
    int shares = 1;
    while (2 * shares <= std::min<int64_t>({fitting, run_pixels_ / kLeastShareRows, kMostShares})) shares *= 2;
    return shares;
  }

  int64_t ShareStart(int64_t share) const {
    const int64_t shares = waves_ * shares_;
    return share * (run_pixels_ / shares) + std::min(share, run_pixels_ % shares);
  }

  Section SectionOf(int number) const {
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
        std::max(rows * routines_.products.panel_width, std::min(kSectionInputs, inputs_.piece) * section_features_);
    return {{p_.x, p_.channels, rows, taps_.piece, inputs_.piece, routines_, arena},
            arena.Take<T>(rows * PaddedRow<T>(section_features_)),
            arena.Take<T>(panel)};
  }

  void SumShare(const Section& section, int64_t begin, int64_t end, T* sums, const Worker& worker) const {
    std::fill_n(sums, section_size_, T{0});
    const int most = EvenShare(static_cast<int>(end - begin), kBlockRows);
    for (; begin < end; begin += most) {
      const int rows = static_cast<int>(std::min<int64_t>(most, end - begin));
      const Runs<T> pixels = worker.reader.Read(window_, begin, rows, section.taps, section.channels);
      const Rows<const T> cotangent = ReadCotangent(section.features, begin, rows, worker.cotangent);
      if (depthwise_) {
        AddDepthwise(section, pixels, cotangent, rows, sums);
      } else {
        AddPanels(section, pixels, cotangent, rows, sums, worker.panel);
      }
      if (section.has_bias) {
        std::fill_n(worker.panel, section.features.count, T{0});
        routines_.products.add(cotangent, rows, section.features.count, {worker.panel, 0});
        routines_.products.add({worker.panel, 0}, 1, section.features.count, {BiasSums(sums), 0});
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
      routines_.conversions.read_rows(p_.y.dtype, p_.y.At(start), all, count, features.count, to.From(row));
    }
    return to;
  }

  void AddDepthwise(const Section& section, const Runs<T>& pixels, Rows<const T> cotangent, int rows, T* sums) const {
    for (int first = 0; first < rows; first += kDepthwiseRows) {
      const Runs<T> taps = pixels.From(first, 0, 0).Transposed();
      const int width = section.inputs.count, depth = std::min(kDepthwiseRows, rows - first);
      routines_.products.multiply_lanes(
          {taps, cotangent.From(first), {sums, width}, section.taps.count, width, depth, true});
    }
  }

  void AddPanels(const Section& section, const Runs<T>& pixels, Rows<const T> cotangent, int rows, T* sums,
                 T* panel) const {
    const ProductRoutines<T>& products = routines_.products;
    for (int first = 0; first < section.columns(); first += products.panel_width) {
      const int width = std::min(products.panel_width, section.columns() - first);
      const Index padded = products.Padded(width);
      if (padded > width) std::fill_n(panel, rows * padded, T{0});
      for (int done = 0, count; done < width; done += count) {
        const int tap = (first + done) / section.inputs.count, input = (first + done) % section.inputs.count;
        count = std::min(width - done, section.inputs.count - input);
        products.copy(pixels.From(0, tap, input), rows, count, {panel + done, padded});
      }
      const Runs<T> a{cotangent.data, 1, 0};
      const Rows<T> c{sums + first, sums_stride_};
      const Prefetch later = NextBlock(section, pixels, rows, first);
      products.multiply_panel({a, cotangent.stride, panel, c, section.outputs.count, width, 1, rows, true, later});
    }
  }

  // The last tap prefetches the pixels that it will probably need for the next block. The other taps mostly read those
  // same pixels.
  Prefetch NextBlock(const Section& section, const Runs<T>& pixels, int rows, int column) const {
    const int input = column - (section.columns() - section.inputs.count), middle = rows / 2;
    if (input < 0 || !Holds<T>(p_.x)) return {};
    const Index stride = Index{window_.axes[kMaxRank - 1].stride} * p_.channels * sizeof(T);
    const auto pixel = reinterpret_cast<uintptr_t>(*pixels.From(middle, section.taps.count - 1, 0).table);
    return {reinterpret_cast<const void*>(pixel + (rows - middle) * stride + input * sizeof(T)), stride,
            CeilDiv(rows, section.outputs.count), rows};
  }

  void AddShares(int number, int64_t image, const Worker& worker) const {
    const Section section = SectionOf(number);
    T* sums = sums_ + number * section_size_;
    if (shares_ > 1) {
      const Rows<const T> others{sums + sections_ * section_size_, sections_ * section_size_};
      routines_.products.add(others, shares_ - 1, static_cast<int>(section_size_), {sums, 0});
    }
    const int64_t features = p_.sizes.features, inputs = p_.channels / p_.sizes.feature_groups;
    for (int tap = 0; tap < section.taps.count; ++tap) {
      const int64_t start =
          p_.dkernel.Start(image) + (section.taps.first + tap) * inputs * features + section.features.first;
      const T* tap_sums = sums + tap * section.inputs.count;
      if (depthwise_) {
        dkernel_.Add(start, tap_sums, section.features.count);
        continue;
      }
      const Rows<T> terms{worker.panel, section.outputs.count};
      routines_.products.transpose({tap_sums, sums_stride_}, section.outputs.count, section.inputs.count, terms);
      for (int i = 0; i < section.inputs.count; ++i) {
        dkernel_.Add(start + (section.inputs.first + i) * features, terms[i], section.outputs.count);
      }
    }
    if (section.has_bias)
      dbias_.Add(p_.dbias.Start(image) + section.features.first, BiasSums(sums), section.features.count);
  }

  const Problem& p_;
  const Routines<T> routines_;
  const Window window_;
  const bool depthwise_;
  const int groups_;
  const Cut inputs_, taps_, outputs_;
  const int sections_, section_features_;
  const Index sums_stride_, section_size_;
  const int64_t run_pixels_;
  const int shares_;
  const int64_t waves_;
  T* const sums_;  // [share][section]
  LongSum<T> dkernel_, dbias_;
  std::vector<Worker> workers_;
};

Results Takes(const Problem& p, const InstructionSet&) {
  // Each feature group lists its pixels in a table of its own. With fewer inputs than this, making the table would cost
  // more than the product.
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

extern constexpr Algorithm<Problem> kPlainKernelGradient =
    AlgorithmOf<plain::KernelGradient<float>, plain::KernelGradient<double>>::Named("plain", plain::Takes);

}  // namespace jax_deform::cpu
