// The frame of a forward pass: for each tile of output pixels, samples its columns into cache and multiplies them by
// the kernel. A `Sampler` supplies the samples, and has these members:
//
//   Sampler(const Problem&, const Routines<T>&, Arena&)
//   Scratch Take(Arena&)                       one thread's scratch
//   Prepare(pixel_stride, tap_stride)          called once, with the strides of the columns
//   block_pixels()                             how many output pixels it likes to sample together
//   bool Sample(span, scratch, columns)        returns false to give up
//   kNeedsFiniteResults                        whether the pass must also give up at a result that is not finite
#pragma once

#include <atomic>

#include "cpu/product/product.h"
#include "cpu/runtime/long_sum.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/folded_batch.h"
#include "cpu/samples/locator.h"

namespace jax_deform::cpu {

template <class T, class Sampler>
class ForwardTiles {
 public:
  ForwardTiles(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(FoldBatch(problem)),
        sizes_(problem.sizes),
        routines_{instructions},
        sampler_(p_, routines_, arena),
        product_(MakeProduct(sizes_, routines_)),
        kernel_(arena.Take<T>(product_ ? product_->packed_kernel_size() : 0)),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return NameOf(product_); }

  bool Run(Team& team) {
    const Columns<T> layout = SampledColumns(workers_[0]);
    sampler_.Prepare(layout.pixel_stride, layout.tap_stride);
    for (int64_t run = 0; run < p_.images && !gave_up_; run += p_.run_length) {
      if (product_) {
        const void* kernel = p_.kernel.At(p_.kernel.Start(run));
        team.Run(product_->pack_tasks(), [&](int task, int worker) {
          product_->PackKernel(task, false, p_.kernel.dtype, kernel, kernel_, workers_[worker].scratch);
        });
      }
      const int64_t begin = run * p_.geometry.output_pixels, pixels = p_.run_pixels();
      const int rows = TileRows(pixels, MostRows(), team.size());
      team.RunNeighbours(CeilDiv<int64_t>(pixels, rows), [&](int64_t tile, int worker) {
        if (!gave_up_) RunTile(begin + tile * rows, begin + std::min((tile + 1) * rows, pixels), workers_[worker]);
      });
    }
    return !gave_up_;
  }

 private:
  static constexpr int64_t kCachedTileBytes = 256 << 10;  // columns that stay in the L2 cache
  static constexpr int64_t kMaxTileBytes = 2 << 20;

  struct Worker {
    typename Sampler::Scratch sampling;
    Rows<T> columns, wide, y;  // `wide` holds a block's columns until the product narrows them
    T *bias, *scratch;
  };

  int Taps() const { return ChannelsOf(p_).taps; }
  // `gather` sums its taps as it samples them, unless they are too many for float32.
  bool HasColumns() const { return product_ || Taps() > kShortSum; }
  bool Narrows() const { return product_ && product_->takes_bfloat16(); }
  Index TapSize() const { return sizes_.channels / (Narrows() ? 2 : 1); }
  Index ColumnSize() const { return HasColumns() ? Taps() * TapSize() : 0; }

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
    return {sampler_.Take(arena),
            {arena.Take<T>(rows * column_row), column_row},
            {arena.Take<T>(Narrows() ? sampler_.block_pixels() * 2 * ColumnSize() : 0), 2 * ColumnSize()},
            {arena.Take<T>(rows * y_row), y_row},
            arena.Take<T>(product_ ? sizes_.features : 0),
            arena.Take<T>(product_ ? product_->scratch_size() : 0)};
  }

  Columns<T> SampledColumns(const Worker& worker) const {
    const Rows<T> rows = Narrows() ? worker.wide : HasColumns() ? worker.columns : worker.y;
    return {rows.data, rows.stride, HasColumns() ? sizes_.channels : 0};
  }

  void* ResultOf(const Span& span) const {
    return p_.y.At(p_.y.Start(span.image) + int64_t{span.first} * sizes_.features);
  }

  void Check(Rows<const T> results, int rows) {
    if (Sampler::kNeedsFiniteResults && !routines_.sampling.are_finite(results, rows, sizes_.features)) gave_up_ = true;
  }

  void SampleSpan(const Span& span, T* to, Worker& worker) {
    Columns<T> out = SampledColumns(worker);
    out.data = to;
    if (!sampler_.Sample(span, worker.sampling, out)) gave_up_ = true;
  }

  void RunTile(int64_t begin, int64_t end, Worker& worker) {
    const int rows = static_cast<int>(end - begin), features = sizes_.features;
    const bool straight_to_y = !HasColumns() && p_.y.dtype == kDtypeOf<T>;
    ForEachImage(p_.geometry.output_pixels, begin, end, [&](const Span& span) {
      if (straight_to_y) {
        T* const y = static_cast<T*>(ResultOf(span));
        SampleSpan(span, y, worker);
        Check({y, features}, span.count);
      } else if (Narrows()) {
        for (int done = 0; done < span.count; done += sampler_.block_pixels()) {
          const int count = std::min(sampler_.block_pixels(), span.count - done);
          SampleSpan({span.image, span.first + done, count, 0}, worker.wide.data, worker);
          product_->Narrow(worker.wide, count, worker.columns.From(span.row + done));
        }
      } else {
        SampleSpan(span, HasColumns() ? worker.columns[span.row] : worker.y[span.row], worker);
      }
    });
    if (straight_to_y) return;

    if (product_)
      product_->Forward(kernel_, {worker.columns.data, worker.columns.stride, TapSize()}, rows, worker.y,
                        worker.scratch);
    for (int row = 0; row < rows && HasColumns() && !product_; ++row) {
      SumRows<T>({worker.columns[row], features}, Taps(), features,
                 [&](int first, const double* sums, int count) { std::copy_n(sums, count, worker.y[row] + first); });
    }
    Check(worker.y, rows);

    ForEachImage(p_.geometry.output_pixels, begin, end, [&](const Span& span) {
      if (const Operand& bias = p_.bias) {
        routines_.sampling.read(bias.dtype, bias.At(bias.Start(span.image)), features, worker.bias);
        routines_.products.add({worker.bias, 0}, span.count, features, worker.y.From(span.row));
      }
      routines_.sampling.write_rows(worker.y.From(span.row), span.count, features, p_.y.dtype, ResultOf(span),
                                    features);
    });
  }

  const Problem p_;
  const Sizes sizes_;
  const Routines<T> routines_;
  Sampler sampler_;
  const std::unique_ptr<Product<T>> product_;
  T* const kernel_;
  std::vector<Worker> workers_;
  std::atomic<bool> gave_up_{false};
};

}  // namespace jax_deform::cpu
