// The result and dx of a predictor, which is the plain convolution that gives a layer its offsets, by Winograd's
// algorithm.
//
// The transforms mix a tile's pixels, so a NaN, or the rounding error of one huge pixel, would reach outputs whose
// windows do not hold that pixel. Such a tile is called overloaded, and the forward pass computes it directly. A
// cotangent has no natural scale, so for dx only a value that is not finite overloads a tile, and the algorithm then
// gives up.
//
// Even a tiny error matters in an offset that should be 0, because -1e-7 takes the slope on the other side of a pixel.
// So an output whose window holds only zeros is made exactly 0.
#include <atomic>
#include <limits>
#include <mutex>
#include <numeric>
#include <optional>

#include "cpu/algorithms/winograd/tiles.h"
#include "cpu/product/product.h"

namespace jax_deform::cpu {
namespace winograd {
namespace {

constexpr int kMostTiles = 48;  // in one task. They share each load of the transformed kernel.
constexpr int kInputChunk = 64, kOutputChunk = 64;
constexpr int kKernelRows = 16;  // the most input channels in one task of the kernel's transform

// A tile's load bounds the sum of the magnitudes of its terms, and so its rounding error. For n input channels,
//
//   load^2 = n * the sum over the channels of (the pixels' sum of squares) * (the taps' largest sum of squares).
//
// Offsets of about two pixels have a load of 100 to 400. At kMostLoad, inputs that were chosen to make their errors add
// up moved an offset by about 0.005 pixel, and 0.01 is allowed. A tile's energy is its load^2 / n.
constexpr float kMostLoad = 1536;

// Pieces of `size` channels. The last also takes the remainder, so that none is narrower than a vector.
std::vector<Range> Chunks(int channels, int size) {
  std::vector<Range> chunks;
  for (int first = 0; first < channels; first += chunks.back().count)
    chunks.push_back({first, channels - first < size + size / 2 ? channels - first : size});
  return chunks;
}

// Computes overloaded tiles of the forward pass by a direct convolution.
class DirectTiles {
 public:
  struct Scratch {
    WindowReader<float> reader;
    float *row, *product;
  };

  DirectTiles(const Problem& problem, const Routines<float>& routines, Arena& arena)
      : p_(problem), routines_(routines), window_(p_.geometry) {
    Sizes sizes = p_.sizes;
    sizes.bfloat16_products = false;
    product_ = MakeProduct(sizes, routines);
    kernel_ = arena.Take<float>(product_->packed_kernel_size());
  }

  Scratch Take(Arena& arena) const {
    return {{p_.x, p_.channels, kMostPixels, p_.sizes.taps, p_.channels, routines_, arena},
            arena.Take<float>(kMostPixels * p_.sizes.features),
            arena.Take<float>(product_->scratch_size())};
  }

  // For `tiles` tiles side by side, from `first` on.
  void Compute(const Tile& first, int tiles, const Scratch& scratch) {
    Pack(p_.kernel.At(p_.kernel.Start(first.image)), scratch.product);
    const int height = window_.axes[1].count, width = window_.axes[2].count, features = p_.sizes.features;
    const int end = std::min(first.column + tiles * kTileSide, width);
    for (int row = first.row; row < std::min(first.row + kTileSide, height); ++row) {
      for (int column = first.column; column < end; column += kMostPixels) {
        const int count = std::min(kMostPixels, end - column);
        const int64_t pixel = (int64_t{first.depth} * height + row) * width + column;
        const Runs<float> columns = scratch.reader.Read(window_, first.image * window_.places() + pixel, count,
                                                        {0, p_.sizes.taps}, {0, p_.channels});
        product_->Forward(kernel_, columns, count, {scratch.row, features}, scratch.product);
        routines_.conversions.write(scratch.row, count * features, p_.y.dtype,
                                    p_.y.At(p_.y.Start(first.image) + pixel * features));
      }
    }
  }

 private:
  static constexpr int kMostPixels = 48;

  // Most calls have no such tile, so the first task that meets one packs the kernel.
  void Pack(const void* kernel, float* scratch) {
    const std::lock_guard lock(packing_);
    for (int task = 0; packed_ != kernel && task < product_->pack_tasks(); ++task)
      product_->PackKernel(task, false, p_.kernel.dtype, kernel, kernel_, scratch);
    packed_ = kernel;
  }

  const Problem& p_;
  const Routines<float> routines_;
  const Window window_;
  std::unique_ptr<Product<float>> product_;
  float* kernel_;
  std::mutex packing_;
  const void* packed_ = nullptr;
};

// "Inputs" and "outputs" are this convolution's channels, so for dx they are the cotangent's and those of x.
//
// To stay in the L2 cache, a task holds the points of all the inputs or of all the outputs, whichever are fewer. It
// takes the others a chunk at a time.
class Convolution {
 public:
  Convolution(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(problem),
        routines_{instructions},
        loops_(*kWinogradLoops[instructions.vector_set]),
        lanes_(routines_.products.lanes),
        tiles_(p_.geometry, !p_.forward),
        source_(p_.forward ? p_.x : p_.y),
        result_(p_.forward ? p_.y : p_.dx),
        inputs_(p_.forward ? p_.channels : p_.sizes.features),
        outputs_(p_.forward ? p_.sizes.features : p_.channels),
        depth_(tiles_.slices() * inputs_),
        holds_inputs_(depth_ < outputs_),
        input_chunks_(Chunks(inputs_, kInputChunk)),
        output_chunks_(Chunks(outputs_, holds_inputs_ ? kOutputChunk : outputs_)),
        input_row_(PaddedRow<float>(holds_inputs_ ? depth_ : Widest(input_chunks_))),
        output_row_(RoundUp(Widest(output_chunks_), lanes_)),
        input_point_(PaddedRow<float>(kMostTiles * input_row_)),
        output_point_(PaddedRow<float>(kMostTiles * output_row_)),
        kernel_(arena.Take<float>(int64_t{kTilePoints} * depth_ * RoundUp(outputs_, lanes_))),
        norms_(arena.Take<float>(depth_)),
        zeros_(arena.Take<float>(inputs_)),
        direct_(p_.forward ? std::make_unique<DirectTiles>(p_, routines_, arena) : nullptr),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return "matrix"; }

  bool Run(Team& team) {
    std::fill_n(zeros_, inputs_, 0.f);
    const int64_t count = p_.run_length * tiles_.per_image();
    const int per_task = TileRows(count, kMostTiles, team.size());
    const int rows = team.size() > 4 ? kKernelRows / 4 : kKernelRows, pieces = CeilDiv(inputs_, rows);
    for (int64_t image = 0; image < p_.images && !gave_up_; image += p_.run_length) {
      team.Run(tiles_.slices() * pieces, [&](int task, int worker) {
        const int first = task % pieces * rows;
        TransformKernel(image, task / pieces, {first, std::min(rows, inputs_ - first)}, workers_[worker]);
      });
      team.Run(CeilDiv<int64_t>(count, per_task), [&](int64_t task, int worker) {
        const int own = static_cast<int>(std::min<int64_t>(per_task, count - task * per_task));
        if (!gave_up_) RunTiles(image * tiles_.per_image() + task * per_task, own, workers_[worker]);
      });
    }
    return !gave_up_;
  }

 private:
  struct Worker {
    float *input_points, *output_points;  // [point][tile][channel]
    float* energy;                        // [tile][lane]
    float* pixels;                        // [output pixel][channel], for those not written in place
    float *taps, *unswapped;              // [tap][input][output], and one tap as the kernel has it
    std::optional<DirectTiles::Scratch> direct;
  };

  static int Widest(const std::vector<Range>& chunks) { return std::max(chunks.front().count, chunks.back().count); }

  Worker TakeWorker(Arena& arena) const {
    const Index kernel_rows = Index{kKernelRows} * RoundUp(outputs_, lanes_);
    return {arena.Take<float>(kTilePoints * input_point_),
            arena.Take<float>(kTilePoints * output_point_),
            arena.Take<float>(kMostTiles * lanes_),
            arena.Take<float>(kTileOutputs * outputs_),
            arena.Take<float>(kTileTaps * kernel_rows),
            arena.Take<float>(kernel_rows),
            direct_ ? std::optional(direct_->Take(arena)) : std::nullopt};
  }

  template <class Body>
  void ForEachPanel(Range outputs, const Body& body) const {
    const int width = routines_.products.panel_width, padded = RoundUp(outputs.count, lanes_);
    for (int first = 0; first < padded; first += width) body(first, std::min(width, padded - first));
  }

  // The transformed kernel is [output chunk][slice][input chunk][point][panel][input][output], the order of reading.
  float* KernelBlock(Range outputs, int slice, Range inputs) const {
    const Index before = Index{slice} * inputs_ + inputs.first;
    return kernel_ + kTilePoints * (Index{outputs.first} * depth_ + before * RoundUp(outputs.count, lanes_));
  }

  // Leaves the taps of a few inputs in `worker.taps`, with zeros after the last output.
  Rows<const float> ReadTaps(int64_t image, int slice, Range inputs, const Worker& worker) const {
    const Operand& kernel = p_.kernel;
    const Index row = RoundUp(outputs_, lanes_), tap_size = inputs.count * row;
    std::fill_n(worker.taps, kTileTaps * tap_size, 0.f);
    for (int i = 0; i < kTileTaps; ++i) {
      const int tap = p_.forward ? slice * kTileTaps + i : p_.sizes.taps - 1 - slice * kTileTaps - i;
      const int64_t start = kernel.Start(image) + int64_t{tap} * inputs_ * outputs_;
      const Rows<float> to{worker.taps + i * tap_size, row}, unswapped{worker.unswapped, inputs.count};
      if (p_.forward) {
        routines_.conversions.read_rows(kernel.dtype, kernel.At(start + int64_t{inputs.first} * outputs_), outputs_,
                                        inputs.count, outputs_, to);
      } else {
        routines_.conversions.read_rows(kernel.dtype, kernel.At(start + inputs.first), inputs_, outputs_, inputs.count,
                                        unswapped);
        routines_.products.transpose(unswapped, outputs_, inputs.count, to);
      }
    }
    return {worker.taps, tap_size};
  }

  void TransformKernel(int64_t image, int slice, Range inputs, const Worker& worker) const {
    const Rows<const float> taps = ReadTaps(image, slice, inputs, worker);
    const Range chunk = input_chunks_[std::min<size_t>(inputs.first / kInputChunk, input_chunks_.size() - 1)];
    for (int i = 0; i < inputs.count; ++i) {
      float* const norms = worker.energy;
      std::fill_n(norms, lanes_, 0.f);
      for (const Range outputs : output_chunks_) {
        const float* from = taps.data + i * RoundUp(outputs_, lanes_) + outputs.first;
        const Index point = Index{chunk.count} * RoundUp(outputs.count, lanes_);
        ForEachPanel(outputs, [&](int first, int width) {
          float* to =
              KernelBlock(outputs, slice, chunk) + first * chunk.count + (inputs.first + i - chunk.first) * width;
          for (int j = 0; j < width; j += lanes_)
            loops_.from_taps({from + first + j, taps.stride}, {to + j, point}, norms);
        });
      }
      norms_[slice * inputs_ + inputs.first + i] = *std::max_element(norms, norms + lanes_);
    }
  }

  void RunTiles(int64_t first, int count, const Worker& worker) {
    Tile tiles[kMostTiles];
    for (int i = 0; i < count; ++i) tiles[i] = tiles_.At(first + i);
    TransformAndMultiply(tiles, count, worker);
    for (int i = 0, side_by_side; i < count; i += std::max(side_by_side, 1)) {
      side_by_side = 0;
      while (i + side_by_side < count && IsOverloaded(i + side_by_side, worker) &&
             (side_by_side == 0 || tiles[i + side_by_side].column > 0))
        ++side_by_side;
      if (side_by_side) direct_ ? direct_->Compute(tiles[i], side_by_side, *worker.direct) : void(gave_up_ = true);
    }
  }

  // Judges by the channels that have been transformed so far.
  bool IsOverloaded(int tile, const Worker& worker) const {
    const float most_energy = p_.forward ? kMostLoad * kMostLoad / depth_ : std::numeric_limits<float>::max();
    const float* energy = worker.energy + tile * lanes_;
    return !(std::accumulate(energy, energy + lanes_, 0.f) <= most_energy);
  }

  // Stops as soon as every tile is overloaded, because such tiles are computed again anyway.
  void TransformAndMultiply(const Tile* tiles, int count, const Worker& worker) const {
    std::fill_n(worker.energy, count * lanes_, 0.f);
    TileOutputSet zero_outputs[kMostTiles];
    std::fill_n(zero_outputs, count, kEveryTileOutput);
    for (const Range outputs : output_chunks_) {
      for (int slice = 0; slice < tiles_.slices(); ++slice) {
        for (const Range inputs : input_chunks_) {
          float* const points = worker.input_points + (holds_inputs_ ? slice * inputs_ + inputs.first : 0);
          for (int i = 0; i < count && outputs.first == 0; ++i)
            TransformInputs(tiles[i], slice, inputs, points + i * input_row_, worker.energy + i * lanes_,
                            zero_outputs[i]);
          int overloaded = 0;
          while (overloaded < count && IsOverloaded(overloaded, worker)) ++overloaded;
          if (overloaded == count) return;
          Multiply(points, count, slice, inputs, outputs, worker.output_points);
        }
      }
      for (int i = 0; i < count; ++i)
        WriteOutputs(tiles[i], outputs, worker.output_points + i * output_row_, zero_outputs[i], worker);
    }
  }

  // Also takes out of `zero_outputs` each output whose window in this slice holds anything but zeros.
  void TransformInputs(const Tile& tile, int slice, Range inputs, float* points, float* energy,
                       TileOutputSet& zero_outputs) const {
    void* starts[kTilePoints];
    tiles_.ListInputs(tile, slice, source_, inputs_, zeros_, starts);
    ForEachVector(inputs, lanes_, [&](int channel) {
      loops_.from_inputs({starts, source_.dtype, channel}, {points + channel - inputs.first, input_point_},
                         norms_ + slice * inputs_ + channel, energy);
    });
    if (zero_outputs)
      zero_outputs = loops_.with_zero_windows({starts, source_.dtype, inputs.first}, inputs.count, zero_outputs);
  }

  void Multiply(const float* points, int tiles, int slice, Range inputs, Range outputs, float* sums) const {
    const float* kernel = KernelBlock(outputs, slice, inputs);
    for (int point = 0; point < kTilePoints; ++point) {
      const Runs<float> a{points + point * input_point_, input_row_, 0};
      ForEachPanel(outputs, [&](int first, int width) {
        const int size = inputs.count * width, lines = size * sizeof(float) / kCacheLine;
        const Rows<float> c{sums + point * output_point_ + first, output_row_};
        const Prefetch next_panel{kernel + size, kCacheLine, CeilDiv(lines, tiles), lines};
        routines_.products.multiply_panel(
            {a, 1, kernel, c, tiles, width, 1, inputs.count, slice > 0 || inputs.first > 0, next_panel});
        kernel += size;
      });
    }
  }

  void WriteOutputs(const Tile& tile, Range outputs, const float* points, TileOutputSet zero_outputs,
                    const Worker& worker) const {
    void *starts[kTileOutputs], *unrounded[kTileOutputs];
    tiles_.ListOutputs(tile, result_, outputs_, worker.pixels, starts);
    const bool in_place = result_.dtype == Dtype::kFloat32;
    for (int i = 0; i < kTileOutputs && !in_place; ++i) unrounded[i] = worker.pixels + i * outputs_;
    ForEachVector(outputs, lanes_, [&](int channel) {
      loops_.to_outputs({points + channel - outputs.first, output_point_},
                        {in_place ? starts : unrounded, Dtype::kFloat32, channel}, zero_outputs);
    });
    for (int i = 0; i < kTileOutputs && !in_place; ++i) {
      if (starts[i] == worker.pixels) continue;
      routines_.conversions.write(worker.pixels + i * outputs_ + outputs.first, outputs.count, result_.dtype,
                                  static_cast<char*>(starts[i]) + outputs.first * SizeOf(result_.dtype));
    }
  }

  const Problem& p_;
  const Routines<float> routines_;
  const WinogradLoops& loops_;
  const int lanes_;
  const Tiles tiles_;
  const Operand &source_, &result_;
  const int inputs_, outputs_, depth_;  // `depth_` counts the inputs of all slices
  const bool holds_inputs_;
  const std::vector<Range> input_chunks_, output_chunks_;
  const Index input_row_, output_row_, input_point_, output_point_;  // strides of a worker's points
  float *const kernel_, *const norms_, *const zeros_;
  const std::unique_ptr<DirectTiles> direct_;
  const std::vector<Worker> workers_;
  std::atomic<bool> gave_up_{false};
};

Results Takes(const Problem& p, const InstructionSet& instructions) {
  if (!Repays(p, instructions)) return 0;
  return p.forward ? (p.bias ? 0 : kY) : p.dx.examples == p.images ? kDx : 0;
}

}  // namespace
}  // namespace winograd

extern constexpr Algorithm<Problem> kWinogradConvolution =
    AlgorithmOf<winograd::Convolution>::Named("winograd", winograd::Takes, Role::kMayGiveUp);

}  // namespace jax_deform::cpu
