// Pools box by box, with channels first. A task takes a block of one plane's channels, and all the boxes on that plane.
// It works on a copy of the block with channels last, which stays in its cache, so the whole image is never transposed.
#include <numeric>
#include <utility>

#include "cpu/algorithm.h"
#include "cpu/algorithms/pool/bins.h"
#include "cpu/runtime/crowds.h"

namespace jax_deform::cpu {
namespace pool {
namespace {

// The boxes, sorted by plane and otherwise in order. Planes are numbered through all the examples of x, and boxes
// through all the images.
class BoxesByPlane {
 public:
  explicit BoxesByPlane(const Pooling& p) : first_(p.images / p.images_per_example * p.planes + 1) {
    std::vector<int64_t> planes;
    for (int64_t image = 0; image < p.images; ++image) {
      const Starts starts(p, image);
      for (int bin = 0; bin < p.bins; bin += p.bins_per_box())
        planes.push_back(image / p.images_per_example * p.planes + Bin(p, starts, bin).plane());
    }
    for (const int64_t plane : planes) ++first_[plane];
    std::partial_sum(first_.begin(), first_.end(), first_.begin());
    boxes_.resize(planes.size());
    for (int64_t box = planes.size(); box-- > 0;) boxes_[--first_[planes[box]]] = box;
  }

  int64_t planes() const { return first_.size() - 1; }
  int64_t Count(int64_t plane) const { return first_[plane + 1] - first_[plane]; }
  const int64_t* On(int64_t plane) const { return boxes_.data() + first_[plane]; }

 private:
  std::vector<int64_t> first_, boxes_;
};

template <class T>
class ByBoxes {
 public:
  ByBoxes(const Pooling& p, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(p),
        routines_{instructions},
        loops_(kPoolLoops[instructions.vector_set]->Of<T>()),
        pixels_(Index{p.shape[0]} * p.shape[1]),
        boxes_per_image_(p.bins / p.bins_per_box()),
        boxes_per_flush_(BoxesPerFlush()),
        width_(BlockWidth(threads)),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Pooling& p) { return pool::UsefulThreads(p); }
  const char* product_name() const { return ""; }

  bool Run(Team& team) {
    const BoxesByPlane boxes(p_);
    const int64_t blocks = CeilDiv(p_.channels, width_);
    team.Run(boxes.planes() * blocks, [&](int64_t task, int worker) {
      const int64_t plane = task / blocks;
      const int first = static_cast<int>(task % blocks) * width_;
      const Operand& image = p_.y ? p_.x : p_.dx;
      const int64_t start = image.Start(plane / p_.planes * p_.images_per_example);
      const Block block{{first, std::min(width_, p_.channels - first)},
                        start + (plane % p_.planes * p_.channels + first) * pixels_,
                        boxes.On(plane),
                        boxes.Count(plane)};
      p_.y ? Average(block, workers_[worker]) : Spread(block, workers_[worker]);
    });
    return true;
  }

 private:
  // Transposes go through a buffer of this many channels by this many pixels, where the dtype is converted too.
  static constexpr int kBufferChannels = 16, kBufferPixels = 256;

  struct Block {
    Range channels;
    int64_t start;  // in x or dx
    const int64_t* boxes;
    int64_t box_count;
  };

  struct Worker {
    AxisWeights<T> rows;
    std::vector<AxisWeights<T>> columns;  // for each column of a box's bins
    double* column_divisors;
    T *pixels, *bins, *buffer;
    double* totals;  // for SumRegion in the forward pass, and for the flushed sums in the backward pass
  };

  // The boxes that pad a list may all cover one pixel. So the sums are flushed to double before they can become long or
  // be a crowd.
  int64_t BoxesPerFlush() const {
    if (p_.y || p_.float64) return INT64_MAX;
    return CeilDiv<int64_t>(std::min<int64_t>(kShortSum * pixels_ / kPixelsPerBin, kCrowdTerms), p_.bins_per_box());
  }

  // The most channels that fit the cache and still give every thread a task.
  int BlockWidth(int threads) const {
    constexpr int64_t kCachedBytes = 1 << 20, kMostWidth = 64;
    const int64_t width = std::min({kCachedBytes / (pixels_ * int64_t{sizeof(T)}), kMostWidth,
                                    CeilDiv<int64_t>(int64_t{p_.channels} * p_.planes, threads)});
    return static_cast<int>(
        std::min<int64_t>(std::max<int64_t>(width / kBufferChannels, 1) * kBufferChannels, p_.channels));
  }

  Worker TakeWorker(Arena& arena) const {
    Worker worker{AxisWeights<T>(p_, 0, arena)};
    for (int j = 0; j < p_.box_bins[1]; ++j) worker.columns.emplace_back(p_, 1, arena);
    worker.column_divisors = arena.Take<double>(p_.box_bins[1]);
    worker.pixels = arena.Take<T>(pixels_ * width_);
    worker.bins = arena.Take<T>(Index{p_.bins_per_box()} * width_);
    worker.buffer = arena.Take<T>(kBufferChannels * kBufferPixels);
    const bool may_flush = p_.images_per_example * boxes_per_image_ > boxes_per_flush_;
    worker.totals = arena.Take<double>(may_flush ? pixels_ * width_ : width_);
    return worker;
  }

  void Average(const Block& block, Worker& w) const {
    if (block.box_count > 0) ReadTransposed(p_.x, block.start, block.channels.count, pixels_, w.pixels, w.buffer);
    for (int64_t i = 0; i < block.box_count; ++i) {
      const bool placed = ForEachBin(block, block.boxes[i], w, [&](const Region<T>& region, T scale, T* sums) {
        SumRegion(loops_, region, kDtypeOf<T>, w.pixels, scale, sums, w.totals);
      });
      if (!placed) std::fill_n(w.bins, Index{p_.bins_per_box()} * width_, std::numeric_limits<T>::quiet_NaN());
      WriteTransposed(w.bins, block.channels.count, p_.bins_per_box(), p_.y, BinsStart(p_.y, block, i), w.buffer);
    }
  }

  void Spread(const Block& block, Worker& w) const {
    const Index size = pixels_ * width_;
    const bool flushes = block.box_count > boxes_per_flush_;
    std::fill_n(w.pixels, size, T{0});
    if (flushes) std::fill_n(w.totals, size, 0.0);
    for (int64_t i = 0; i < block.box_count; ++i) {
      if (i > 0 && i % boxes_per_flush_ == 0) {
        for (Index j = 0; j < size; ++j) w.totals[j] += std::exchange(w.pixels[j], T{0});
      }
      const Operand& from = p_.cotangent;
      ReadTransposed(from, BinsStart(from, block, i), block.channels.count, p_.bins_per_box(), w.bins, w.buffer);
      ForEachBin(block, block.boxes[i], w, [&](const Region<T>& region, T scale, T* cotangent) {
        loops_.spread(region, cotangent, scale, w.pixels);
      });
    }
    for (Index j = 0; flushes && j < size; ++j) w.pixels[j] = static_cast<T>(w.totals[j] + w.pixels[j]);
    WriteTransposed(w.pixels, block.channels.count, pixels_, p_.dx, block.start, w.buffer);
  }

  // Where the block's channels of its i-th box start in y or its cotangent.
  int64_t BinsStart(const Operand& bins, const Block& block, int64_t i) const {
    const int64_t image = block.boxes[i] / boxes_per_image_, box = block.boxes[i] % boxes_per_image_;
    return bins.Start(image) + (box * p_.channels + block.channels.first) * p_.bins_per_box();
  }

  // Calls body(region, the weight of each sample, the bin's row of `w.bins`) for each bin of a box. Returns false if
  // the box's position is not finite.
  template <class Body>
  bool ForEachBin(const Block& block, int64_t box, Worker& w, const Body& body) const {
    const Starts starts(p_, box / boxes_per_image_);
    const int64_t first = box % boxes_per_image_ * p_.bins_per_box();
    const int columns = p_.box_bins[1];
    for (int j = 0; j < columns; ++j) {
      const Steps across = Bin(p_, starts, first + j).Along(1, 0);
      if (!across.IsFinite()) return false;
      w.column_divisors[j] = w.columns[j].Find(across, false);
    }
    for (int bin = 0; bin < p_.bins_per_box(); bin += columns) {
      const Steps down = Bin(p_, starts, first + bin).Along(0, 0);
      if (!down.IsFinite()) return false;
      const double divisor = w.rows.Find(down, false);
      for (int j = 0; j < columns; ++j) {
        body(Region<T>{w.rows.values(), w.columns[j].values(), Index{p_.shape[1]} * width_, width_,
                       block.channels.count},
             static_cast<T>(1 / (divisor * w.column_divisors[j])), w.bins + Index{bin + j} * width_);
      }
    }
    return true;
  }

  // Calls body(first channel, channels, first pixel, pixels).
  template <class Body>
  static void ForEachBufferful(int channels, Index pixels, const Body& body) {
    for (int c = 0; c < channels; c += kBufferChannels) {
      for (Index i = 0; i < pixels; i += kBufferPixels)
        body(c, std::min(kBufferChannels, channels - c), i,
             static_cast<int>(std::min<Index>(kBufferPixels, pixels - i)));
    }
  }

  // From (channels, pixels) at element `start` of an operand, to (pixels, width_).
  void ReadTransposed(const Operand& from, int64_t start, int channels, Index pixels, T* to, T* buffer) const {
    ForEachBufferful(channels, pixels, [&](int c, int rows, Index i, int columns) {
      routines_.conversions.read_rows(from.dtype, from.At(start + c * pixels + i), pixels, rows, columns,
                                      {buffer, columns});
      routines_.products.transpose({buffer, columns}, rows, columns, {to + i * width_ + c, width_});
    });
  }

  void WriteTransposed(const T* from, int channels, Index pixels, const Operand& to, int64_t start, T* buffer) const {
    ForEachBufferful(channels, pixels, [&](int c, int rows, Index i, int columns) {
      routines_.products.transpose({from + i * width_ + c, width_}, columns, rows, {buffer, columns});
      routines_.conversions.write_rows({buffer, columns}, rows, columns, to.dtype, to.At(start + c * pixels + i),
                                       pixels);
    });
  }

  const Pooling& p_;
  const Routines<T> routines_;
  const PoolLoops<T>& loops_;
  const Index pixels_;
  const int64_t boxes_per_image_, boxes_per_flush_;
  const int width_;  // of a block, in channels
  std::vector<Worker> workers_;
};

// Each thread holds at least 16 channels of a whole plane and of a box's bins, so neither may be large.
Results Takes(const Pooling& p, const InstructionSet&) {
  const bool fits =
      p.channels >= 16 && p.shape[0] * p.shape[1] <= 1 << 17 && std::max(p.box_bins[0], p.box_bins[1]) <= 32;
  return p.channels_first && fits && p.groups == 1 && !p.mask && !p.doffset && !p.dmask ? p.results() : 0;
}

}  // namespace
}  // namespace pool

extern constexpr Algorithm<Pooling> kPoolByBoxes =
    AlgorithmOf<pool::ByBoxes<float>, pool::ByBoxes<double>, Pooling>::Named("pool_boxes", pool::Takes);

}  // namespace jax_deform::cpu
