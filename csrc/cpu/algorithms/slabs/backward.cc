// The backward pass for any call. It takes a slab of output pixels at a time, in two steps.
//
// First, threads take tiles of output pixels. Each multiplies its tile's cotangent by the transposed kernel, and then
// visits each sample for its offset and mask gradients and to sample its column again.
//
// Second, threads share out the sums. Each band of dx, and each element of dkernel and of the other sums, belongs to
// one task, which adds the slab's terms in the order of the pixels. So the number of threads changes no bit.
#include "cpu/algorithm.h"
#include "cpu/algorithms/slabs/image_gradient.h"
#include "cpu/algorithms/slabs/slab.h"
#include "cpu/samples/folded_batch.h"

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
class Slabs {
 public:
  Slabs(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(FoldBatch(problem)),
        sizes_(problem.sizes),
        routines_{instructions},
        sampler_(p_, routines_, ImageLayout::Of(p_), PartGroups(p_), arena),
        product_(MakeProduct(sizes_, routines_, true)),
        kernel_(arena.Take<T>(product_ ? product_->packed_kernel_size() : 0)),
        slab_(p_, product_.get(), threads, arena),
        dx_(p_, routines_, sampler_.scale(), arena),
        doffset_(SumOf(p_.doffset, sizes_.samples_per_pixel() * sizes_.rank, arena)),
        dmask_(SumOf(p_.dmask, sizes_.samples_per_pixel(), arena)),
        dbias_(SumOf(p_.dbias, sizes_.features, arena)),
        dkernel_(SumOf(p_.dkernel, p_.dkernel.example_size, arena,
                       std::min(slab_.rows_per_term, p_.geometry.output_pixels))),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return NameOf(product_); }

  bool Run(Team& team) {
    sampler_.Prepare(product_ ? slab_.dcolumns.stride : sizes_.features, product_ ? sizes_.channels : 0);
    ClearSums(p_, team);
    ForEachSum([&](LongSum<T>& sum, const Operand& gradient) { sum.Begin(gradient.data, team); });

    // Samples near a band's ends are visited for several bands, so there are fewer bands if dkernel keeps threads busy.
    bands_ = !p_.dx ? 0 : p_.dkernel ? std::max(3 * team.size() / 4, 1) : team.size();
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
    typename Sampler<T>::Scratch sampling;
    T* scratch;
  };

  // What the first step notes of a tile for the owners of dx.
  struct Tile {
    static constexpr int kRandomCorners = 16;

    Range rows;  // of the slab
    bool finite_cotangent;
    Reach reach;
    int64_t random_corners[kRandomCorners];
  };

  // The long sum of a gradient that gets a term in `width` of its elements from every `rows` output pixels.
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
    return {sampler_.Take(arena, NeedsDerivatives()), arena.Take<T>(product_ ? product_->scratch_size() : 0)};
  }

  // The images must share a kernel.
  void RunImages(int64_t first_image, int64_t end_image, Team& team) {
    const int64_t pixels = p_.geometry.output_pixels;
    dx_.Begin(first_image, end_image - first_image, team);
    // Long sums are flushed after each period of rows. A period's length does not depend on the threads.
    const int64_t period = std::min(dx_.most_rows(), dkernel_ ? int64_t{kShortSum} * slab_.rows_per_term : INT64_MAX);
    for (int64_t begin = first_image * pixels, rows; begin < end_image * pixels; begin += rows) {
      rows = std::min(period, end_image * pixels - begin);
      for (int64_t done = 0; done < rows; done += slab_.capacity)
        RunSlab(begin + done, static_cast<int>(std::min<int64_t>(slab_.capacity, rows - done)), team);
      dx_.Flush(rows, team);
      dkernel_.Flush(CeilDiv<int64_t>(rows, slab_.rows_per_term) / double{kShortSum}, p_.dkernel.Start(first_image),
                     p_.dkernel.example_size, team);
    }
    dx_.End(end_image, team);
  }

  void RunSlab(int64_t begin, int count, Team& team) {
    const int rows = TileRows(count, MostTileRows(sizes_), team.size());
    tiles_.resize(CeilDiv(count, rows));
    team.Run(tiles_.size(), [&](int tile, int worker) {
      tiles_[tile] = {{tile * rows, std::min(rows, count - tile * rows)}, true, {}, {}};
      VisitTile(begin, tiles_[tile], workers_[worker]);
    });
    corners_.clear();
    for (const Tile& tile : tiles_) {
      if (bands_ > 1) corners_.insert(corners_.end(), std::begin(tile.random_corners), std::end(tile.random_corners));
    }
    std::sort(corners_.begin(), corners_.end());
    AddSlab(begin, count, team);
  }

  const void* CotangentOf(const Span& span) const {
    return p_.y.At(p_.y.Start(span.image) + int64_t{span.first} * sizes_.features);
  }

  // The cotangent of a span's samples, where the span starts at `row` of the slab. `gather` sums its taps, so all the
  // taps of a window have their output pixel's cotangent.
  Rows<const T> SampleCotangent(const Span& span, int row) const {
    if (product_) return slab_.dcolumns.From(row);
    return {slab_.cotangent.data ? slab_.cotangent[row] : static_cast<const T*>(CotangentOf(span)), sizes_.features};
  }

  // Calls body(located block, its row of the slab, its first channel) for all the samples of a tile.
  template <class Body>
  void ForEachBlock(int64_t slab_begin, const Tile& tile, bool in_detail, const Worker& worker,
                    const Body& body) const {
    const int64_t begin = slab_begin + tile.rows.first;
    for (int group = 0; group < p_.groups; group += sampler_.part_groups()) {
      sampler_.ForEachBlock(
          begin, begin + tile.rows.count, group, in_detail, worker.sampling,
          [&](LocatedBlock<T>& block) { body(block, tile.rows.first + block.row, group * p_.group_width()); });
    }
  }

  void VisitTile(int64_t slab_begin, Tile& tile, const Worker& worker) const {
    const int first_row = tile.rows.first, rows = tile.rows.count, features = sizes_.features;
    const int64_t begin = slab_begin + first_row;
    ForEachImage(p_.geometry.output_pixels, begin, begin + rows, [&](const Span& span) {
      if (!slab_.cotangent.data) return;
      routines_.conversions.read_rows(p_.y.dtype, CotangentOf(span), features, span.count, features,
                                      slab_.cotangent.From(first_row + span.row));
    });
    if (!NeedsSampleCotangent() && !p_.dkernel) return;
    if (product_) product_->PackCotangent(slab_.ProductCotangent(), first_row, rows);
    if (product_ && NeedsSampleCotangent())
      product_->ColumnGradient(kernel_, slab_.ProductCotangent(), first_row, rows, slab_.dcolumns);
    // Differentiating shows whether the cotangent is finite. Otherwise that takes a look of its own.
    ForEachImage(
        p_.geometry.output_pixels, begin, p_.dx && !NeedsDerivatives() ? begin + rows : begin, [&](const Span& span) {
          tile.finite_cotangent &= routines_.conversions.are_moderate(
              SampleCotangent(span, first_row + span.row), span.count, product_ ? sizes_.column_size() : features);
        });

    if (!NeedsDerivatives() && !p_.dkernel && bands_ == 1) return;
    int blocks = 0;
    ForEachBlock(slab_begin, tile, NeedsDerivatives(), worker, [&](LocatedBlock<T>& block, int row, int channel) {
      if (bands_ > 1) NoteReach(block, ++blocks, tile);
      VisitBlock(block, row, channel, tile, worker);
    });
    if (p_.dkernel) product_->PackColumns(slab_.columns.From(first_row), rows);
  }

  // The tile's n-th block replaces one in n of the random corners, so that all its blocks have about equal shares.
  void NoteReach(const LocatedBlock<T>& block, int n, Tile& tile) const {
    const int64_t start = dx_.FirstIndex(block.image);
    tile.reach.Add(sampler_.Reach(block), start);
    for (int i = n - 1; i < Tile::kRandomCorners; i += n)
      tile.random_corners[i] = start + RandomCorner<T>(block, block.first + i);
  }

  void VisitBlock(LocatedBlock<T>& block, int row, int channel, Tile& tile, const Worker& worker) const {
    if (!NeedsDerivatives() && !p_.dkernel) return;
    const void* const x = p_.x.At(p_.x.Start(block.image) + channel);
    T* const columns = p_.dkernel ? slab_.columns[row] + channel : nullptr;
    if (!NeedsDerivatives()) return sampler_.Sample(block, p_.x.dtype, x, columns, worker.sampling);
    tile.finite_cotangent &= sampler_.Differentiate(block, p_.x.dtype, x, SampleCotangent(block, row).data + channel,
                                                    columns, nullptr, worker.sampling);
    // If output pixels share a gradient, the slab keeps the gradient's terms for the second step.
    const auto keep = [&](const T* values, int per_sample, const PerPixelOperand& gradient, T* terms) {
      if (!gradient.shared) return sampler_.Write(block, values, per_sample, gradient);
      sampler_.Write(block, values, per_sample, kDtypeOf<T>, terms,
                     Index{row} * sizes_.samples_per_pixel() * per_sample);
    };
    keep(worker.sampling.gradients.doffset, sizes_.rank, p_.doffset, slab_.doffset);
    keep(worker.sampling.gradients.dmask, 1, p_.dmask, slab_.dmask);
  }

  void AddSlab(int64_t begin, int rows, Team& team) const {
    const int owners = bands_;
    const int kernel_tasks = p_.dkernel ? product_->gradient_tasks() : 0;
    T* dkernel = static_cast<T*>(p_.dkernel.At(p_.dkernel.Start(begin / p_.geometry.output_pixels)));
    team.Run(owners + 1 + kernel_tasks, [&](int task, int worker) {
      if (task < owners) {
        ScatterToBand(begin, task, workers_[worker]);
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

  void ScatterToBand(int64_t slab_begin, int number, const Worker& worker) const {
    const auto start = [&](int band) {
      return band == bands_ ? INT64_MAX : band ? corners_[corners_.size() * band / bands_] : 0;
    };
    const int64_t first = start(number), end = start(number + 1);
    for (const Tile& tile : tiles_) {
      if (bands_ > 1 && !tile.reach.Meets(first, end)) continue;
      ForEachBlock(slab_begin, tile, false, worker, [&](LocatedBlock<T>& block, int row, int channel) {
        const Band band = dx_.BandOf(block.image, first, end);
        sampler_.Scatter(block, SampleCotangent(block, row).data + channel, dx_.SumsOf(block.image) + channel,
                         tile.reach.LiesIn(first, end) ? nullptr : &band,
                         !(tile.finite_cotangent && sampler_.IsFinite(block)), worker.sampling);
      });
    }
  }

  void AddShared(int64_t begin, int rows, const T* terms, Index per_sample, const PerPixelOperand& gradient,
                 const LongSum<T>& sum) const {
    const Index per_pixel = per_sample * sizes_.samples_per_pixel();
    Block block;
    sampler_.blocks().ForEach(begin, begin + rows, block, [&] {
      sampler_.blocks().ForEachStretch(block, gradient, per_pixel, [&](const Stretch& stretch) {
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
  Sampler<T> sampler_;
  const std::unique_ptr<Product<T>> product_;
  T* const kernel_;
  const Slab<T> slab_;
  ImageGradient<T> dx_;
  LongSum<T> doffset_, dmask_, dbias_, dkernel_;
  std::vector<Worker> workers_;
  int bands_ = 0;
  std::vector<Tile> tiles_;       // of the current slab
  std::vector<int64_t> corners_;  // all the random corners of those tiles, in ascending order
};

Results Takes(const Problem&, const InstructionSet&) { return kGradients; }

}  // namespace

extern constexpr Algorithm<Problem> kSlabs = AlgorithmOf<Slabs<float>, Slabs<double>>::Named("slabs", Takes);

}  // namespace jax_deform::cpu
