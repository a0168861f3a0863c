// The forward pass: for each tile of output pixels, samples its columns into cache and multiplies them by the kernel.
#include "cpu/pass.h"
#include "cpu/product/product.h"
#include "cpu/runtime/long_sum.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/folded_batch.h"
#include "cpu/samples/locator.h"

namespace jax_deform::cpu {
namespace {

constexpr int64_t kCachedTileBytes = 256 << 10;  // columns that stay in the L2 cache
constexpr int64_t kMaxTileBytes = 2 << 20;

template <class T>
class ForwardPass {
 public:
  ForwardPass(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(FoldBatch(problem)),
        sizes_(problem.sizes),
        routines_{instructions},
        locator_(p_, routines_, arena),
        product_(MakeProduct(sizes_, routines_)),
        kernel_(arena.Take<T>(product_ ? product_->packed_kernel_size() : 0)),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return NameOf(product_); }

  bool Run(Team& team) {
    locator_.Prepare();
    const int64_t run_pixels = p_.run_pixels();
    const int rows = TileRows(run_pixels, MostRows(), team.size());
    for (int64_t begin = 0; begin < sizes_.pixels; begin += run_pixels) {
      if (product_) {
        const void* kernel = p_.kernel.At(p_.kernel.Start(begin / p_.geometry.output_pixels));
        team.Run(product_->pack_tasks(), [&](int task, int worker) {
          product_->PackKernel(task, false, p_.kernel.dtype, kernel, kernel_, workers_[worker].scratch);
        });
      }
      team.Run(CeilDiv<int64_t>(run_pixels, rows), [&](int64_t tile, int worker) {
        const int64_t first = begin + tile * rows;
        RunTile(first, std::min(first + rows, begin + run_pixels), workers_[worker]);
      });
    }
    return true;
  }

 private:
  struct Worker {
    Points<T> points;
    Rows<T> columns, wide, y;  // `wide` holds a block's columns until the product narrows them
    T *bias, *scratch;
  };

  // `gather` sums its taps as it samples them, unless they are too many for float32.
  bool HasColumns() const { return product_ || locator_.channels().taps > kShortSum; }
  bool Narrows() const { return product_ && product_->takes_bfloat16(); }
  Index TapSize() const { return sizes_.channels / (Narrows() ? 2 : 1); }
  Index ColumnSize() const { return HasColumns() ? locator_.channels().taps * TapSize() : 0; }

  // Tiles shrink to stay in the L2 cache only while the kernel does too; a larger kernel needs a tile of its own size.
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
    return {locator_.TakePoints(arena, false),
            {arena.Take<T>(rows * column_row), column_row},
            {arena.Take<T>(Narrows() ? locator_.block_pixels() * 2 * ColumnSize() : 0), 2 * ColumnSize()},
            {arena.Take<T>(rows * y_row), y_row},
            arena.Take<T>(product_ ? sizes_.features : 0),
            arena.Take<T>(product_ ? product_->scratch_size() : 0)};
  }

  void RunTile(int64_t begin, int64_t end, Worker& worker) const {
    const int rows = static_cast<int>(end - begin), features = sizes_.features;
    const Operand &bias = p_.bias, &y = p_.y;
    const auto start_of = [&](const Span& span) { return y.Start(span.image) + int64_t{span.first} * features; };
    const bool straight_to_y = !HasColumns() && y.dtype == kDtypeOf<T>;
    locator_.blocks().ForEach(begin, end, [&](const Block& block) {
      Columns<T> out{straight_to_y ? static_cast<T*>(y.At(start_of(block))) : worker.y[block.row], features, 0};
      if (HasColumns()) out = {worker.columns[block.row], worker.columns.stride, sizes_.channels};
      if (Narrows()) out = {worker.wide.data, worker.wide.stride, sizes_.channels};
      locator_.Find(block, worker.points);
      routines_.sampling.sample(worker.points, locator_.channels(), locator_.ImageOf(block), out);
      if (Narrows()) product_->Narrow(worker.wide, block.count, worker.columns.From(block.row));
    });
    if (straight_to_y) return;
    if (product_)
      product_->Forward(kernel_, {worker.columns.data, worker.columns.stride, TapSize()}, rows, worker.y,
                        worker.scratch);
    for (int row = 0; row < rows && HasColumns() && !product_; ++row) {
      SumRows<T>({worker.columns[row], features}, locator_.channels().taps, features,
                 [&](int first, const double* sums, int count) { std::copy_n(sums, count, worker.y[row] + first); });
    }

    ForEachImage(p_.geometry.output_pixels, begin, end, [&](const Span& span) {
      if (bias) routines_.sampling.read(bias.dtype, bias.At(bias.Start(span.image)), features, worker.bias);
      for (Index i = 0; bias && i < span.count; ++i) {
        T* row = worker.y[span.row + i];
        for (int j = 0; j < features; ++j) row[j] += worker.bias[j];
      }
      routines_.sampling.write_rows(worker.y.From(span.row), span.count, features, y.dtype, y.At(start_of(span)),
                                    features);
    });
  }

  const Problem p_;
  const Sizes sizes_;
  const Routines<T> routines_;
  Locator<T> locator_;
  const std::unique_ptr<Product<T>> product_;
  T* const kernel_;
  std::vector<Worker> workers_;
};

Results Takes(const Problem&, const InstructionSet&) { return kY; }

}  // namespace

extern constexpr Pass kGeneralForward = PassOf<ForwardPass<float>, ForwardPass<double>>::Named("general", Takes);

}  // namespace jax_deform::cpu
