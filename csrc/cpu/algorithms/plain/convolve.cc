// A plain convolution's result and its dx. The result has exactly the bits that zero offsets give. dx is a convolution
// too, of the cotangent with the transposed kernel, so each pixel of dx gathers its terms and nothing is scattered.
#include <numeric>

#include "cpu/algorithm.h"
#include "cpu/product/product.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/window.h"

namespace jax_deform::cpu {
namespace plain {
namespace {

constexpr int64_t kMostTileBytes = 1 << 20;
constexpr int kMostRows = 96;
constexpr int kMostPhases = 64;
constexpr int64_t kMostTransposedBytes = 16 << 20;

// The items first + i * stride of an axis of `size`.
struct Slice {
  int first = 0, stride = 1, size = 1;
};

int64_t Find(const Slice* slices, const int* indices) {
  int64_t found = 0;
  for (int i = 0; i < kMaxRank; ++i) found = found * slices[i].size + slices[i].first + indices[i] * slices[i].stride;
  return found;
}

// Some pixels of the result, and the taps of the kernel that reach them. The forward pass has a single phase. Under a
// stride, dx has one for each remainder of a pixel's position, so that no product is spent on the zeros in between.
struct Phase {
  Window window;
  Slice pixels[kMaxRank], taps[kMaxRank];
};

std::vector<Phase> ForwardPhases(const Geometry& geometry) {
  Phase phase{Window(geometry), {}, {}};
  for (int i = 0; i < kMaxRank; ++i) phase.pixels[i].size = phase.window.axes[i].count;
  return {phase};
}

std::vector<Phase> GradientPhases(const Geometry& geometry) {
  std::vector<Phase> phases{{Window(geometry), {}, {}}};
  for (int i = 0; i < kMaxRank; ++i) {
    std::vector<Phase> split;
    for (Phase phase : phases) {
      const Axis axis = phase.window.axes[i];
      const int common = std::gcd(axis.stride, axis.step), period = axis.stride / common;
      for (int pixel = 0; pixel < std::min(axis.stride, axis.size); ++pixel) {
        int tap = 0;
        while (tap < std::min(period, axis.taps) && (pixel - axis.Position(0, tap)) % axis.stride != 0) ++tap;
        const bool reached = tap < std::min(period, axis.taps);
        phase.window.axes[i] = {CeilDiv(axis.size - pixel, axis.stride),
                                axis.count,
                                reached ? CeilDiv(axis.taps - tap, period) : 0,
                                reached ? (pixel - axis.Position(0, tap)) / axis.stride : 0,
                                1,
                                -axis.step / common,
                                axis.boundary};
        phase.pixels[i] = {pixel, axis.stride, axis.size};
        phase.taps[i] = {tap, period, axis.taps};
        split.push_back(phase);
      }
    }
    phases = std::move(split);
  }
  return phases;
}

template <class T>
class Convolution {
 public:
  Convolution(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(problem),
        routines_{instructions},
        gradient_(!p_.forward),
        source_(gradient_ ? p_.y : p_.x),
        result_(gradient_ ? p_.dx : p_.y),
        phases_(gradient_ ? GradientPhases(p_.geometry) : ForwardPhases(p_.geometry)),
        sizes_(p_.sizes) {
    if (gradient_) std::swap(sizes_.channels, sizes_.features);
    int most_taps = 1;
    int64_t packed_size = 0;
    for (const Phase& phase : phases_) {
      sizes_.taps = phase.window.taps();
      const auto& product = products_.emplace_back(sizes_.taps > 0 ? MakeProduct(sizes_, routines_) : nullptr);
      if (!product) continue;
      most_taps = std::max(most_taps, sizes_.taps);
      packed_size = std::max(packed_size, product->packed_kernel_size());
      scratch_size_ = std::max(scratch_size_, product->scratch_size());
    }
    sizes_.taps = most_taps;
    packed_ = arena.Take<T>(packed_size);
    transposed_ = arena.Take<T>(gradient_ ? most_taps * (p_.kernel.example_size / p_.sizes.taps) : 0);
    workers_ = ForEachThread(threads, [&] { return TakeWorker(arena); });
  }

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return NameOf(products_[0]); }

  bool Run(Team& team) {
    for (int64_t image = 0; image < p_.images; image += p_.run_length) {
      for (size_t i = 0; i < phases_.size(); ++i) {
        const Phase& phase = phases_[i];
        const Product<T>* product = products_[i].get();
        if (product) Pack(phase, *product, image, team);
        const int64_t begin = image * phase.window.places(), places = p_.run_length * phase.window.places();
        const int rows = TileRows(places, MostRows(), team.size());
        team.Run(CeilDiv<int64_t>(places, rows), [&](int64_t tile, int worker) {
          const int count = static_cast<int>(std::min<int64_t>(rows, places - tile * rows));
          RunTile(phase, product, begin + tile * rows, count, workers_[worker]);
        });
      }
    }
    return true;
  }

 private:
  static constexpr int kTransposedRows = 16;  // of the kernel, in one task

  struct Worker {
    WindowReader<T> reader;
    T *tile, *bias, *kernel_rows, *scratch;
  };

  int MostRows() const {
    const int64_t row_bytes =
        WindowReader<T>::BytesPerRow(source_, sizes_.taps, sizes_.channels) + sizes_.features * sizeof(T);
    const int64_t places = p_.images * phases_[0].window.places();
    return static_cast<int>(std::clamp<int64_t>(std::min(kMostTileBytes / row_bytes, places), 1, kMostRows));
  }

  Worker TakeWorker(Arena& arena) const {
    const int rows = MostRows();
    const int64_t kernel_rows = gradient_ ? std::min(kTransposedRows, p_.channels / sizes_.feature_groups) : 0;
    return {{source_, sizes_.channels, rows, sizes_.taps, sizes_.channels, routines_, arena},
            arena.Take<T>(int64_t{rows} * sizes_.features),
            arena.Take<T>(sizes_.features),
            arena.Take<T>(kernel_rows * p_.sizes.features),
            arena.Take<T>(scratch_size_)};
  }

  void Pack(const Phase& phase, const Product<T>& product, int64_t image, Team& team) const {
    if (gradient_) Transpose(phase, image, team);
    const Dtype dtype = gradient_ ? kDtypeOf<T> : p_.kernel.dtype;
    const void* kernel = gradient_ ? transposed_ : p_.kernel.At(p_.kernel.Start(image));
    team.Run(product.pack_tasks(), [&](int task, int worker) {
      product.PackKernel(task, false, dtype, kernel, packed_, workers_[worker].scratch);
    });
  }

  // The phase's taps, with each group's inputs and outputs swapped.
  void Transpose(const Phase& phase, int64_t image, Team& team) const {
    const int groups = sizes_.feature_groups, features = p_.sizes.features;
    const int inputs = p_.channels / groups, outputs = features / groups, pieces = CeilDiv(inputs, kTransposedRows);
    team.Run(phase.window.taps() * pieces, [&](int task, int worker) {
      const int tap = task / pieces, input = task % pieces * kTransposedRows;
      const int rows = std::min(kTransposedRows, inputs - input);
      int coordinates[kMaxRank];
      phase.window.UnravelTap(tap, coordinates);
      const int64_t first = p_.kernel.Start(image) + (Find(phase.taps, coordinates) * inputs + input) * features;
      T *from = workers_[worker].kernel_rows, *to = transposed_ + int64_t{tap} * outputs * p_.channels + input;
      routines_.conversions.read(p_.kernel.dtype, p_.kernel.At(first), Index{rows} * features, from);
      for (int group = 0; group < groups; ++group) {
        routines_.products.transpose({from + group * outputs, features}, rows, outputs,
                                     {to + group * inputs, p_.channels});
      }
    });
  }

  // Whether the results of these places lie one after another, in the type of sums.
  bool InPlace(const Window& window, int64_t begin, int rows) const {
    const int64_t first = begin / window.places(), last = (begin + rows - 1) / window.places();
    return Holds<T>(result_) && phases_.size() == 1 && result_.Example(last) - result_.Example(first) == last - first;
  }

  void RunTile(const Phase& phase, const Product<T>* product, int64_t begin, int rows, const Worker& worker) const {
    const Window& window = phase.window;
    const int features = sizes_.features;
    const bool in_place = InPlace(window, begin, rows);
    const int64_t start = result_.Start(begin / window.places()) + begin % window.places() * features;
    const Rows<T> tile{in_place ? static_cast<T*>(result_.At(start)) : worker.tile, features};
    if (product) {
      const Runs<T> columns =
          worker.reader.Read(window, begin, rows, {0, window.taps()}, {0, sizes_.channels}, product->takes_bfloat16());
      product->Forward(packed_, columns, rows, tile, worker.scratch);
    } else {
      std::fill_n(tile.data, rows * tile.stride, T{0});
    }

    window.ForEachLine(begin, rows, [&](const Line& line) {
      if (p_.bias && !gradient_) {
        routines_.conversions.read(p_.bias.dtype, p_.bias.At(p_.bias.Start(line.image)), features, worker.bias);
        routines_.products.add({worker.bias, 0}, line.count, features, tile.From(line.row));
      }
      if (in_place) return;
      const int64_t first = result_.Start(line.image) + Find(phase.pixels, line.place) * features;
      routines_.conversions.write_rows(tile.From(line.row), line.count, features, result_.dtype, result_.At(first),
                                       Index{phase.pixels[kMaxRank - 1].stride} * features);
    });
  }

  const Problem& p_;
  const Routines<T> routines_;
  const bool gradient_;
  const Operand &source_, &result_;
  const std::vector<Phase> phases_;
  Sizes sizes_;  // of the largest phase's product, whose channels are the source's
  std::vector<std::unique_ptr<Product<T>>> products_;  // one for each phase, or null if no tap reaches it
  int64_t scratch_size_ = 0;
  T *packed_, *transposed_;
  std::vector<Worker> workers_;
};

Results TakesForward(const Problem& p, const InstructionSet&) { return p.plain() ? kY : 0; }

// Each pixel of dx gathers one term for each tap. So this takes only windows in which no tap reads the same pixel at
// two places.
Results TakesImageGradient(const Problem& p, const InstructionSet&) {
  if (!p.plain() || p.dx.examples != p.images) return 0;
  int64_t phases = 1;
  for (const Axis& axis : Window(p.geometry).axes) {
    const bool wraps_once = axis.boundary == Boundary::kWrap && int64_t{axis.count} * axis.stride == axis.size;
    if (axis.stride == 0 || !(axis.boundary == Boundary::kZeros || wraps_once)) return 0;
    phases *= std::min(axis.stride, axis.size);
  }
  const int64_t kernel_bytes = p.kernel.example_size * SizeOf(Accumulation(p.kernel.dtype));
  return phases <= kMostPhases && kernel_bytes <= kMostTransposedBytes ? kDx : 0;
}

using Convolutions = AlgorithmOf<Convolution<float>, Convolution<double>>;

}  // namespace
}  // namespace plain

extern constexpr Algorithm<Problem> kPlainForward = plain::Convolutions::Named("plain", plain::TakesForward);
extern constexpr Algorithm<Problem> kPlainImageGradient =
    plain::Convolutions::Named("plain", plain::TakesImageGradient);

}  // namespace jax_deform::cpu
