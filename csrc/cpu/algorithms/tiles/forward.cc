// The forward pass of every call with offsets. A thread takes a tile of output pixels, samples the tile's columns into
// memory that stays in its cache, and multiplies them by the kernel.
#include "cpu/algorithm.h"
#include "cpu/engine/sampler.h"
#include "cpu/product/product.h"
#include "cpu/runtime/long_sum.h"
#include "cpu/samples/folded_batch.h"
#include "cpu/samples/frontier.h"

namespace jax_deform::cpu {
namespace {

template <class T>
class Tiles {
 public:
  Tiles(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(FoldBatch(problem)),
        sizes_(problem.sizes),
        routines_{instructions},
        sampler_(p_, routines_, ImageLayout::Of(p_), PartGroups(p_), arena),
        frontier_(p_.geometry, int64_t{p_.channels} * SizeOf(p_.x.dtype)),
        product_(MakeProduct(sizes_, routines_)),
        kernel_(arena.Take<T>(product_ ? product_->packed_kernel_size() : 0)),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return NameOf(product_); }

  bool Run(Team& team) {
    sampler_.Prepare(SampledRows(workers_[0]).stride, HasColumns() ? sizes_.channels : 0);
    for (int64_t run = 0; run < p_.images; run += p_.run_length) {
      if (product_) {
        const void* kernel = p_.kernel.At(p_.kernel.Start(run));
        team.Run(product_->pack_tasks(), [&](int task, int worker) {
          product_->PackKernel(task, false, p_.kernel.dtype, kernel, kernel_, workers_[worker].scratch);
        });
      }
      const int64_t begin = run * p_.geometry.output_pixels, pixels = p_.run_pixels();
      const int rows = TileRows(pixels, MostRows(), team.size());
      team.RunNeighbours(CeilDiv<int64_t>(pixels, rows), [&](int64_t tile, int worker) {
        RunTile(begin + tile * rows, begin + std::min((tile + 1) * rows, pixels), workers_[worker]);
      });
    }
    return true;
  }

 private:
  static constexpr int64_t kCachedTileBytes = 256 << 10;  // of columns that stay in the L2 cache
  static constexpr int64_t kMaxTileBytes = 2 << 20;

  struct Worker {
    typename Sampler<T>::Scratch sampling;
    Rows<T> columns, wide, y;  // `wide` holds a block's columns until the product narrows them to bfloat16.
    T *bias, *scratch;
  };

  // `gather` needs no columns, because it sums its taps as it samples them, unless they are too many for float32.
  static_assert(kShortSum <= kBlockSamples, "the taps that are summed together must lie in one block");
  bool HasColumns() const { return product_ || sizes_.taps > kShortSum; }
  bool Narrows() const { return product_ && product_->takes_bfloat16(); }
  Index TapSize() const { return sizes_.channels / (Narrows() ? 2 : 1); }
  Index ColumnSize() const { return HasColumns() ? sizes_.taps * TapSize() : 0; }

  // A tile shrinks to stay in the L2 cache only while the kernel stays there too. A larger kernel is read from further
  // away once for each tile, so its tiles are as large as the kernel.
  int MostRows() const {
    const int64_t row_bytes = (ColumnSize() + sizes_.features) * sizeof(T);
    const int64_t kernel_bytes = product_ ? product_->packed_kernel_size() * sizeof(T) : 0;
    const int64_t tile_bytes = std::clamp(kernel_bytes, kCachedTileBytes, kMaxTileBytes);
    const int64_t rows = tile_bytes / row_bytes, whole_blocks = rows - (rows > kMinTileRows ? rows % kMinTileRows : 0);
    return static_cast<int>(std::clamp<int64_t>(std::min(whole_blocks, sizes_.pixels), 1, MostTileRows(sizes_)));
  }

  Worker TakeWorker(Arena& arena) const {
    const Index rows = MostRows(), column_row = HasColumns() ? PaddedRow<T>(ColumnSize()) : 0;
    const Index y_row = product_ ? PaddedRow<T>(sizes_.features) : sizes_.features;
    return {sampler_.Take(arena, false),
            {arena.Take<T>(rows * column_row), column_row},
            {arena.Take<T>(Narrows() ? sampler_.block_pixels() * 2 * ColumnSize() : 0), 2 * ColumnSize()},
            {arena.Take<T>(rows * y_row), y_row},
            arena.Take<T>(product_ ? sizes_.features : 0),
            arena.Take<T>(product_ ? product_->scratch_size() : 0)};
  }

  Rows<T> SampledRows(const Worker& worker) const {
    return Narrows() ? worker.wide : HasColumns() ? worker.columns : worker.y;
  }

  void* ResultOf(const Span& span) const {
    return p_.y.At(p_.y.Start(span.image) + int64_t{span.first} * sizes_.features);
  }

  void Sample(const Span& span, Rows<T> to, const Worker& worker) const {
    const int64_t begin = span.image * p_.geometry.output_pixels + span.first;
    const int width = p_.group_width(), groups = sampler_.part_groups();
    for (int group = 0; group < p_.groups; group += groups) {
      const void* const image = p_.x.At(p_.x.Start(span.image) + group * width);
      sampler_.ForEachBlock(begin, begin + span.count, group, false, worker.sampling, [&](LocatedBlock<T>& block) {
        frontier_.Fetch<false>(block, image, p_.x.dtype, groups * width, p_.channels);
        sampler_.Sample(block, p_.x.dtype, image, to[block.row] + group * width, worker.sampling);
      });
    }
  }

  void RunTile(int64_t begin, int64_t end, const Worker& worker) const {
    const int rows = static_cast<int>(end - begin), features = sizes_.features;
    const bool straight_to_y = !HasColumns() && p_.y.dtype == kDtypeOf<T>;
    ForEachImage(p_.geometry.output_pixels, begin, end, [&](const Span& span) {
      if (straight_to_y) return Sample(span, {static_cast<T*>(ResultOf(span)), features}, worker);
      if (!Narrows()) return Sample(span, SampledRows(worker).From(span.row), worker);
      for (int done = 0; done < span.count; done += sampler_.block_pixels()) {
        const int count = std::min(sampler_.block_pixels(), span.count - done);
        Sample({span.image, span.first + done, count, 0}, worker.wide, worker);
        product_->Narrow(worker.wide, count, worker.columns.From(span.row + done));
      }
    });
    if (straight_to_y) return;

    if (product_)
      product_->Forward(kernel_, {worker.columns.data, worker.columns.stride, TapSize()}, rows, worker.y,
                        worker.scratch);
    for (int row = 0; row < rows && HasColumns() && !product_; ++row) {
      SumRows<T>({worker.columns[row], features}, sizes_.taps, features,
                 [&](int first, const double* sums, int count) { std::copy_n(sums, count, worker.y[row] + first); });
    }

    ForEachImage(p_.geometry.output_pixels, begin, end, [&](const Span& span) {
      if (const Operand& bias = p_.bias) {
        routines_.conversions.read(bias.dtype, bias.At(bias.Start(span.image)), features, worker.bias);
        routines_.products.add({worker.bias, 0}, span.count, features, worker.y.From(span.row));
      }
      routines_.conversions.write_rows(worker.y.From(span.row), span.count, features, p_.y.dtype, ResultOf(span),
                                       features);
    });
  }

  const Problem p_;
  const Sizes sizes_;
  const Routines<T> routines_;
  Sampler<T> sampler_;
  const Frontier frontier_;
  const std::unique_ptr<Product<T>> product_;
  T* const kernel_;
  std::vector<Worker> workers_;
};

Results Takes(const Problem&, const InstructionSet&) { return kY; }

}  // namespace

extern constexpr Algorithm<Problem> kTiles = AlgorithmOf<Tiles<float>, Tiles<double>>::Named("tiles", Takes);

}  // namespace jax_deform::cpu
