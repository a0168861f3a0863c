// The backward pass for any call. It takes a slab of output pixels at a time, in two steps.
//
// 1. By tiles of output pixels: multiply the cotangent by the transposed kernel. Then visit each sample once, for its
//    offset and mask gradients and to resample its column.
// 2. By owners of the results: each part of dx, dkernel and the other sums belongs to one task, which adds the slab's
//    terms in pixel order. So threads need neither atomics nor copies of a result, and their number changes no bit.

#include "cpu/pass.h"
#include "cpu/passes/general/image_gradient.h"
#include "cpu/passes/general/slab.h"
#include "cpu/runtime/long_sum.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/folded_batch.h"
#include "cpu/samples/locator.h"

namespace jax_deform::cpu {
namespace {

// The results, other than dx, that start from zero.
void ClearSums(const Problem& p, Team& team) {
  if (p.doffset.shared) Clear(team, p.doffset);
  if (p.dmask.shared) Clear(team, p.dmask);
  Clear(team, p.dkernel);
  Clear(team, p.dbias);
}

template <class T>
class BackwardPass {
 public:
  BackwardPass(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(FoldBatch(problem)),
        sizes_(problem.sizes),
        routines_{instructions},
        locator_(p_, routines_, arena),
        product_(MakeProduct(sizes_, routines_, true)),
        kernel_(arena.Take<T>(product_ ? product_->packed_kernel_size() : 0)),
        slab_(p_, product_.get(), threads, arena),
        dx_(p_, routines_, arena),
        doffset_(SumOf(p_.doffset, sizes_.samples_per_pixel() * sizes_.rank, arena)),
        dmask_(SumOf(p_.dmask, sizes_.samples_per_pixel(), arena)),
        dbias_(SumOf(p_.dbias, sizes_.features, arena)),
        dkernel_(SumOf(p_.dkernel, p_.dkernel.example_size, arena,
                       std::min(slab_.rows_per_term, p_.geometry.output_pixels))),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return NameOf(product_); }

  bool Run(Team& team) {
    locator_.Prepare();
    ClearSums(p_, team);
    ForEachSum([&](LongSum<T>& sum, const Operand& gradient) { sum.Begin(gradient.data, team); });

    // Every owner of dx reads all the samples, so there are fewer when the kernel gradient keeps other threads busy.
    dx_.Divide(p_.dkernel ? std::max(3 * team.size() / 4, 1) : team.size());
    if (product_) product_->Divide(team.size());

    for (int64_t run = 0; run < p_.images; run += p_.run_length) {
      if (product_ && NeedsSampleCotangent()) {
        const void* kernel = p_.kernel.At(p_.kernel.Start(run));
        team.Run(product_->pack_tasks(), [&](int task, int worker) {
          product_->PackKernel(task, true, p_.kernel.dtype, kernel, kernel_, workers_[worker].scratch);
        });
      }
      for (int64_t first = run; first < run + p_.run_length; first += dx_.capacity()) {
        RunImages(first, std::min(first + dx_.capacity(), run + p_.run_length), team);
      }
    }
    ForEachSum([&](LongSum<T>& sum, const Operand& gradient) { sum.End(gradient.size(), team); });
    return true;
  }

 private:
  struct Worker {
    Points<T> points;
    T *dots, *doffset, *dmask, *sink, *scratch;
  };

  // For a gradient to which every `rows` output pixels add `width` elements.
  LongSum<T> SumOf(const Operand& gradient, int64_t width, Arena& arena, int rows = 1) const {
    return {gradient.size(), gradient ? sizes_.pixels / (gradient.size() / width) / rows : 0, arena};
  }

  template <class Body>
  void ForEachSum(const Body& body) {
    body(doffset_, p_.doffset), body(dmask_, p_.dmask), body(dbias_, p_.dbias), body(dkernel_, p_.dkernel);
  }

  bool NeedsDerivatives() const { return p_.doffset || p_.dmask; }
  bool NeedsSampleCotangent() const { return p_.dx || NeedsDerivatives(); }

  Worker TakeWorker(Arena& arena) const {
    const Index samples = locator_.capacity();
    return {locator_.TakePoints(arena, true),
            arena.Take<T>(samples * DotsPerSample(sizes_.rank)),
            arena.Take<T>(samples * sizes_.rank),
            arena.Take<T>(samples),
            arena.Take<T>(sizes_.channels + kSinkSlack),
            arena.Take<T>(product_ ? product_->scratch_size() : 0)};
  }

  // For images that share a kernel.
  void RunImages(int64_t first_image, int64_t end_image, Team& team) {
    const int64_t pixels = p_.geometry.output_pixels;
    dx_.Begin(first_image, end_image - first_image, team);
    // Long sums are banked after each period, whose length the threads do not change.
    const int64_t period = std::min(dx_.most_rows(), dkernel_ ? int64_t{kShortSum} * slab_.rows_per_term : INT64_MAX);
    for (int64_t begin = first_image * pixels, rows; begin < end_image * pixels; begin += rows) {
      rows = std::min(period, end_image * pixels - begin);
      for (int64_t done = 0; done < rows; done += slab_.capacity)
        RunSlab(begin + done, static_cast<int>(std::min<int64_t>(slab_.capacity, rows - done)), team);
      dx_.Bank(rows, team);
      dkernel_.Bank(CeilDiv<int64_t>(rows, slab_.rows_per_term) / double{kShortSum}, p_.dkernel.Start(first_image),
                    p_.dkernel.example_size, team);
    }
    dx_.End(end_image, team);
  }

  void RunSlab(int64_t begin, int count, Team& team) {
    const int rows = TileRows(count, MostTileRows(sizes_), team.size());
    team.Run(CeilDiv(count, rows), [&](int tile, int worker) {
      VisitTile(begin, tile * rows, std::min(rows, count - tile * rows), workers_[worker]);
    });
    dx_.ChooseBands(begin, count, slab_.corners);
    AddSlab(begin, count, team);
  }

  const void* CotangentOf(const Span& span) const {
    return p_.y.At(p_.y.Start(span.image) + int64_t{span.first} * sizes_.features);
  }

  // The gradient of a span's samples, at `row` of the slab. `gather` sums its taps, so they all have the pixel's.
  Columns<const T> SampleCotangent(const Span& span, int row) const {
    if (product_) return {slab_.dcolumns[row], slab_.dcolumns.stride, sizes_.channels};
    return {slab_.cotangent.data ? slab_.cotangent[row] : static_cast<const T*>(CotangentOf(span)), sizes_.features, 0};
  }

  void VisitTile(int64_t slab_begin, int first_row, int rows, Worker& worker) const {
    const int64_t begin = slab_begin + first_row, features = sizes_.features;
    ForEachImage(p_.geometry.output_pixels, begin, begin + rows, [&](const Span& span) {
      if (!slab_.cotangent.data) return;
      routines_.sampling.read_rows(p_.y.dtype, CotangentOf(span), features, span.count, features,
                                   slab_.cotangent.From(first_row + span.row));
    });
    if (!NeedsSampleCotangent() && !p_.dkernel) return;
    if (product_) product_->PackCotangent(slab_.ProductCotangent(), first_row, rows);
    if (product_ && NeedsSampleCotangent()) {
      product_->ColumnGradient(kernel_, slab_.ProductCotangent(), first_row, rows, slab_.dcolumns);
    }
    locator_.blocks().ForEach(begin, begin + rows,
                              [&](const Block& block) { VisitBlock(block, first_row + block.row, worker); });
    if (p_.dkernel) product_->PackColumns(slab_.columns.From(first_row), rows);
  }

  void VisitBlock(const Block& block, int row, Worker& worker) const {
    Points<T>& points = worker.points;
    locator_.Find(block, points);
    const Corners<T> kept = slab_.corners.From(p_.dx ? Index{row} * locator_.channels().points() : 0);
    const int kept_corners = p_.dx ? 1 << sizes_.rank : 0;
    for (int j = 0; j < kept_corners; ++j) {
      FetchAhead<true>(kept.pixel + j * kept.stride, points.count * sizeof(int));
      FetchAhead<true>(kept.weight + j * kept.stride, points.count * sizeof(T));
    }

    const Columns<T> columns{p_.dkernel ? slab_.columns[row] : nullptr, slab_.columns.stride, sizes_.channels};
    if (NeedsDerivatives()) {
      routines_.sampling.differentiate(points, locator_.channels(), locator_.ImageOf(block),
                                       SampleCotangent(block, row), columns, worker.dots, worker.doffset, worker.dmask);
      Keep(block, row, worker.doffset, sizes_.rank, p_.doffset, slab_.doffset);
      Keep(block, row, worker.dmask, 1, p_.dmask, slab_.dmask);
    } else if (columns.data) {
      routines_.sampling.sample(points, locator_.channels(), locator_.ImageOf(block), columns);
    }

    for (int j = 0; j < kept_corners; ++j) {
      std::copy_n(points.corners.pixel + j * points.corners.stride, points.count, kept.pixel + j * kept.stride);
      std::copy_n(points.corners.weight + j * points.corners.stride, points.count, kept.weight + j * kept.stride);
    }
  }

  // Writes a block's values to `gradient`. If pixels share the gradient, the values go to the slab's `terms` instead.
  void Keep(const Block& block, int row, const T* values, Index per_sample, const PerPixelOperand& gradient,
            T* terms) const {
    const Index width = per_sample * sizes_.samples_per_pixel(), count = block.count * width;
    if (gradient.shared) {
      std::copy_n(values, count, terms + row * width);
    } else if (gradient) {
      const int64_t start = gradient.Start(block.image) + block.first * width;
      routines_.sampling.write(values, count, gradient.dtype, gradient.At(start));
      FetchAhead<true>(gradient.At(start + count), count * SizeOf(gradient.dtype));
    }
  }

  void AddSlab(int64_t begin, int rows, Team& team) const {
    const int owners = dx_.tasks();
    const int kernel_tasks = p_.dkernel ? product_->gradient_tasks() : 0;
    T* dkernel = static_cast<T*>(p_.dkernel.At(p_.dkernel.Start(begin / p_.geometry.output_pixels)));
    team.Run(owners + 1 + kernel_tasks, [&](int task, int worker) {
      if (task < owners) {
        Scatter(begin, rows, task, workers_[worker]);
      } else if (task == owners) {
        if (p_.doffset.shared) AddShared(begin, rows, slab_.doffset, sizes_.rank, p_.doffset, doffset_);
        if (p_.dmask.shared) AddShared(begin, rows, slab_.dmask, 1, p_.dmask, dmask_);
        if (p_.dbias) AddBias(begin, rows);
      } else {
        product_->KernelGradient(task - owners - 1, slab_.ProductCotangent(), slab_.columns, rows, dkernel,
                                 workers_[worker].scratch);
      }
    });
  }

  void Scatter(int64_t begin, int rows, int task, const Worker& worker) const {
    std::fill_n(worker.sink, sizes_.channels + kSinkSlack, T{0});  // Stray subnormals would be slow.
    ForEachImage(p_.geometry.output_pixels, begin, begin + rows, [&](const Span& span) {
      dx_.Add(task, span, slab_.corners.From(Index{span.row} * locator_.channels().points()),
              SampleCotangent(span, span.row),
              {{worker.points.address, locator_.capacity()}, worker.sink, worker.points.neighbour});
    });
  }

  void AddShared(int64_t begin, int rows, const T* terms, Index per_sample, const PerPixelOperand& gradient,
                 const LongSum<T>& sum) const {
    const Index per_pixel = per_sample * sizes_.samples_per_pixel();
    locator_.blocks().ForEach(begin, begin + rows, [&](const Block& block) {
      locator_.blocks().ForEachStretch(block, gradient, per_pixel, [&](const Stretch& stretch) {
        const T* first = terms + (block.row + stretch.first) * per_pixel;
        for (int i = 0; i < stretch.count; ++i)
          sum.Add(stretch.start + i * stretch.stride, first + i * per_pixel, per_pixel);
      });
    });
  }

  void AddBias(int64_t begin, int rows) const {
    for (int row = 0; row < rows; row += slab_.rows_per_term) {
      const int64_t end = begin + std::min(row + slab_.rows_per_term, rows);
      ForEachImage(p_.geometry.output_pixels, begin + row, end, [&](const Span& span) {
        SumRows<T>(slab_.cotangent.From(row + span.row), span.count, sizes_.features,
                   [&](int first, const double* sums, int count) {
                     dbias_.Add(p_.dbias.Start(span.image) + first, sums, count);
                   });
      });
    }
  }

  const Problem p_;
  const Sizes sizes_;
  const Routines<T> routines_;
  Locator<T> locator_;
  const std::unique_ptr<Product<T>> product_;
  T* const kernel_;
  const Slab<T> slab_;
  ImageGradient<T> dx_;
  LongSum<T> doffset_, dmask_, dbias_, dkernel_;
  std::vector<Worker> workers_;
};

Results Takes(const Problem&, const InstructionSet&) { return kGradients; }

}  // namespace

extern constexpr Pass kGeneralBackward = PassOf<BackwardPass<float>, BackwardPass<double>>::Named("general", Takes);

}  // namespace jax_deform::cpu
