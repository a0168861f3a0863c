// The backward pass for narrow groups. A unit is a part of the groups of one image, and has planes of dx to itself.
//
// With enough units, one thread takes a whole unit and visits each sample once, for all the gradients. Nothing passes
// from core to core, and no thread waits for another.
//
// With too few, `gather` takes two rounds. The first, by stretches of output pixels, gives doffset and dmask, and notes
// which rows of the image each stretch reaches. In the second, a task owns a band of rows of a unit's dx, and locates
// those stretches again that reach its band. Either way each element of dx gets its terms in the order of the samples.
#include <atomic>
#include <numeric>

#include "cpu/passes/planes/cell_locator.h"
#include "cpu/passes/planes/frontier.h"
#include "cpu/passes/planes/part_product.h"
#include "cpu/samples/folded_batch.h"
#include "cpu/samples/terms.h"

namespace jax_deform::cpu {
namespace planes {
namespace {

// A unit's copies of x, and again of dx, take at most kCachedPlaneBytes, unless they are a single plane.
constexpr int64_t kCachedPlaneBytes = 1 << 20, kMostPlaneBytes = 4 << 20;
constexpr int kMostPartChannels = 64;  // of a convolution, whose tile of columns should stay in the L2 cache
constexpr int kMostStretches = 2048;   // of one unit

// The backward loops take only float32, and for one channel only a contiguous plane.
bool CanStay(const Problem& p) {
  const auto is_float32 = [](const Operand& image) { return !image || image.dtype == Dtype::kFloat32; };
  return is_float32(p.x) && is_float32(p.dx) && (p.group_width() > 1 || p.groups == 1);
}

// Whether a plane is small enough to copy, and is sampled at least `least_samples` times for each of its pixels.
bool RepaysCopy(const Problem& p, double least_samples) {
  const Geometry& g = p.geometry;
  return Planes(p, true).group_stride() * sizeof(float) <= kMostPlaneBytes &&
         1.0 * g.output_pixels * g.taps >= least_samples * g.input_pixels;
}

// The share of the threads' time that is work, if `tasks` equal tasks are dealt out.
double Efficiency(int64_t tasks, int threads) { return 1.0 * tasks / RoundUp<int64_t>(tasks, threads); }

struct Division {
  bool copied;
  int part_groups;
};

// Wide parts share more of each cache line of the offsets and the cotangent, but there must be enough of them. Copies
// pay only once the threads share an image's pixels. The choice changes no bit.
Division Divide(const Problem& p, int threads) {
  const auto narrowed = [&](int64_t most) {
    int groups = PartGroups(p, static_cast<int>(std::min<int64_t>(most, p.groups)));
    while (groups > 1 && Efficiency(p.images * (p.groups / groups), threads) < 0.9) groups = PartGroups(p, groups - 1);
    return groups;
  };
  const int in_place = narrowed(p.kernel ? kMostPartChannels / p.group_width() : p.groups);
  const bool cached = p.x.example_size * sizeof(float) <= kMostPlaneBytes;
  if (CanStay(p) && (p.groups == 1 || (in_place == p.groups && cached) || !RepaysCopy(p, 4))) return {false, in_place};
  const int64_t fitting = kCachedPlaneBytes / (Planes(p, true).group_stride() * sizeof(float));
  return {true, narrowed(std::min<int64_t>(fitting, in_place))};
}

class Backward {
 public:
  Backward(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(FoldBatch(problem)),
        routines_{instructions},
        planes_(p_, Divide(p_, threads).copied),
        part_groups_(Divide(p_, threads).part_groups),
        part_channels_(part_groups_ * p_.group_width()),
        parts_(p_.groups / part_groups_),
        units_(p_.images * parts_),
        in_rounds_(!p_.kernel && Efficiency(units_, threads) < 0.75 && (units_ < threads || !planes_.copied())),
        locator_(p_, routines_, planes_, part_groups_, arena),
        frontier_(p_.geometry, 2 * part_channels_ * sizeof(float)),
        product_(MakeProduct(p_.sizes, routines_, true, part_channels_)),
        stretch_pixels_(RoundUp<int64_t>(CeilDiv(p_.geometry.output_pixels, kMostStretches), locator_.block_pixels())),
        stretches_(CeilDiv<int64_t>(p_.geometry.output_pixels, stretch_pixels_)),
        extents_(arena.Take<Extent>(in_rounds_ ? units_ * stretches_ : 0)),
        slots_(in_rounds_ ? units_ : threads),
        x_copies_(planes_.Take(p_.x ? slots_ * part_groups_ : 0, arena)),
        dx_copies_(planes_.Take(p_.dx ? slots_ * part_groups_ : 0, arena)),
        wave_images_(p_.dkernel ? std::min<int64_t>(p_.images, ImagesPerWave(threads)) : p_.images),
        image_dkernels_(arena.Take<double>(wave_images_ * p_.dkernel.size())),
        dkernel_(p_.dkernel.size(), p_.dkernel ? p_.images : 0, arena),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Problem& p) {
    return p.kernel ? std::min<int64_t>(cpu::UsefulThreads(p), p.images * p.groups) : cpu::UsefulThreads(p);
  }
  const char* product_name() const { return NameOf(product_); }

  bool Run(Team& team) {
    locator_.Prepare(CotangentStride(), product_ ? part_channels_ : 0);
    if (!OwnersClear()) Clear(team, p_.dx);
    in_rounds_ ? RunRounds(team) : RunWholeUnits(team);
    return !gave_up_;
  }

 private:
  struct Unit {
    int64_t image;
    Range groups;
    float *x, *dx;
  };

  struct Worker {
    CellLocator::Scratch cells;
    float *dots, *doffset, *dmask, *widened;
    std::optional<PartProduct> product;
  };

  int ImagesPerWave(int threads) const {
    const int least = threads / std::gcd(threads, parts_);
    return least * static_cast<int>(std::max<int64_t>((1 << 20) / (least * p_.dkernel.size() * sizeof(double)), 1));
  }

  Worker TakeWorker(Arena& arena) const {
    const int rank = p_.sizes.rank;
    const bool widens = !product_ && p_.y.dtype != Dtype::kFloat32;
    Worker worker{locator_.Take(arena),
                  arena.Take<float>(kCellStride << rank),
                  arena.Take<float>(kCellStride * rank),
                  arena.Take<float>(kCellStride),
                  arena.Take<float>(widens ? locator_.block_pixels() * part_channels_ : 0),
                  {}};
    if (product_) worker.product.emplace(p_, routines_, *product_, part_channels_, arena);
    return worker;
  }

  Index CotangentStride() const {
    if (product_) return PartProduct::ColumnStride(p_, part_channels_);
    return p_.y.dtype == Dtype::kFloat32 ? p_.channels : part_channels_;
  }

  // Whether a unit's planes of dx are one range of memory, which its owner clears just before it adds to them.
  bool OwnersClear() const { return planes_.copied() || parts_ == 1; }
  Index UnitSize() const { return planes_.copied() ? part_groups_ * planes_.group_stride() : p_.dx.example_size; }
  bool ReadsX() const { return p_.doffset || p_.dmask || p_.dkernel; }

  Unit UnitAt(int64_t number, int64_t slot) const {
    const int64_t image = number / parts_;
    const Range groups{static_cast<int>(number % parts_) * part_groups_, part_groups_};
    const auto find = [&](const Operand& operand, float* copies) {
      return operand ? planes_.Find(operand, image, groups.first, copies ? copies + slot * UnitSize() : nullptr)
                     : nullptr;
    };
    return {image, groups, find(p_.x, x_copies_), find(p_.dx, dx_copies_)};
  }

  void RunWholeUnits(Team& team) {
    Clear(team, p_.dkernel);
    dkernel_.Begin(p_.dkernel.data, team);
    const int64_t size = p_.dkernel.size(), samples = int64_t{p_.geometry.output_pixels} * locator_.points();
    const int64_t per_task = CeilDiv<int64_t>(4 * kBlockSamples, samples);
    for (int64_t first = 0; first < p_.images && !gave_up_; first += wave_images_) {
      const int64_t images = std::min(wave_images_, p_.images - first), units = images * parts_;
      team.Run(CeilDiv(units, per_task), [&](int64_t task, int worker) {
        for (int64_t i = task * per_task; i < std::min((task + 1) * per_task, units) && !gave_up_; ++i) {
          double* dkernel = size ? image_dkernels_ + i / parts_ * size : nullptr;
          RunUnit(UnitAt(first * parts_ + i, worker), dkernel, workers_[worker]);
        }
      });
      ForEachChunk(team, gave_up_ ? 0 : size, images * sizeof(double), [&](int64_t begin, int64_t end) {
        for (int64_t i = 0; i < images; ++i) dkernel_.Add(begin, image_dkernels_ + i * size + begin, end - begin);
      });
    }
    dkernel_.End(size, team);
  }

  void RunUnit(const Unit& unit, double* dkernel, Worker& worker) {
    const Range all{0, p_.geometry.input_pixels};
    const int pixels = p_.geometry.output_pixels;
    if (ReadsX()) planes_.CopyIn(routines_.sampling, p_.x, unit.image, unit.groups, all, unit.x);
    if (p_.dx && OwnersClear()) std::fill_n(unit.dx, UnitSize(), 0.f);
    if (worker.product) worker.product->Begin(unit.groups.first * p_.group_width(), dkernel);
    const int step = worker.product ? PartProduct::kTileRows : pixels;
    for (int first = 0, rows; first < pixels && !gave_up_; first += rows) {
      rows = std::min(step, pixels - first);
      const Rows<float> columns =
          worker.product ? worker.product->ColumnCotangent(unit.image, first, rows) : Rows<float>{};
      ForEachBlock(unit, {first, rows}, ReadsX(), worker, [&](const Block& block, const CellBlock& cells) {
        const float* cotangent = columns.data ? columns[block.row] : GatherCotangent(unit, block, worker);
        if (p_.dx) FetchFrontier<true>(block, unit.dx);
        if (ReadsX()) {
          FetchFrontier<false>(block, unit.x);
          Differentiate(unit, block, cells, cotangent, dkernel ? columns[block.row] : nullptr, unit.dx, worker);
        } else {
          CheckCotangent(cotangent, block);
          locator_.loops().scatter(cells, cotangent, unit.dx, nullptr);
        }
      });
      if (dkernel && !gave_up_) worker.product->AddTile(rows, first + rows == pixels);
    }
    if (p_.dx) planes_.CopyOut(routines_.sampling, unit.dx, p_.dx, unit.image, unit.groups, all);
  }

  template <bool kWrite>
  void FetchFrontier(const Block& block, const float* planes) const {
    const int pieces = planes_.copied() ? part_groups_ : 1;
    for (int i = 0; i < pieces; ++i) {
      frontier_.Fetch<kWrite>(block, planes + i * planes_.group_stride(), Dtype::kFloat32, part_channels_ / pieces,
                              planes_.pixel_stride());
    }
  }

  void RunRounds(Team& team) {
    const auto for_each_copy = [&](bool wanted, const auto& copy) {
      const int64_t pixels = p_.geometry.input_pixels, count = wanted && planes_.copied() ? p_.images * pixels : 0;
      ForEachChunk(team, count, p_.channels * sizeof(float), [&](int64_t begin, int64_t end) {
        ForEachImage(pixels, begin, end, [&](const Span& span) {
          copy(span.image, UnitAt(span.image * parts_, span.image * parts_), Range{span.first, span.count});
        });
      });
    };
    for_each_copy(ReadsX(), [&](int64_t image, const Unit& first, Range pixels) {
      planes_.CopyIn(routines_.sampling, p_.x, image, {0, p_.groups}, pixels, first.x);
    });

    const int64_t per_task = CeilDiv<int64_t>(8 * kBlockSamples, stretch_pixels_ * locator_.points());
    team.Run(CeilDiv(units_ * stretches_, per_task), [&](int64_t task, int worker) {
      for (int64_t i = task * per_task; i < std::min((task + 1) * per_task, units_ * stretches_) && !gave_up_; ++i)
        extents_[i] = VisitStretch(UnitAt(i / stretches_, i / stretches_), i % stretches_, workers_[worker]);
    });

    int bands = static_cast<int>(CeilDiv<int64_t>(team.size(), units_));
    while (Efficiency(units_ * bands, team.size()) < 0.8) ++bands;
    team.Run(p_.dx && !gave_up_ ? units_ * bands : 0, [&](int64_t task, int worker) {
      const int band = static_cast<int>(task % bands);
      FillBand(task / bands, {BandStart(band, bands), BandStart(band + 1, bands)}, workers_[worker]);
    });
    for_each_copy(p_.dx && !gave_up_, [&](int64_t image, const Unit& first, Range pixels) {
      planes_.CopyOut(routines_.sampling, first.dx, p_.dx, image, {0, p_.groups}, pixels);
    });
  }

  Range StretchAt(int64_t number) const {
    const int64_t first = number * stretch_pixels_;
    return {static_cast<int>(first), static_cast<int>(std::min(stretch_pixels_, p_.geometry.output_pixels - first))};
  }

  Extent VisitStretch(const Unit& unit, int64_t stretch, Worker& worker) {
    Extent reached{INT32_MAX, 0};
    ForEachBlock(unit, StretchAt(stretch), ReadsX(), worker, [&](const Block& block, const CellBlock& cells) {
      const Extent own = locator_.loops().extent(cells);
      reached = {std::min(reached.first, own.first), std::max(reached.end, own.end)};
      const float* cotangent = GatherCotangent(unit, block, worker);
      ReadsX() ? Differentiate(unit, block, cells, cotangent, nullptr, nullptr, worker)
               : CheckCotangent(cotangent, block);
    });
    return reached;
  }

  // The element where a band starts. Bands get equal shares of the samples if each level's are spread evenly over it.
  int BandStart(int band, int bands) const {
    if (band == bands) return static_cast<int>(UnitSize());
    const Geometry& g = p_.geometry;
    const double planes = planes_.copied() ? part_groups_ : 1, share = planes * band / bands;
    const double tap = (share - std::floor(share)) * g.taps;
    const int number = g.LevelNumber(static_cast<int>(tap));
    const Level& level = g.levels[number];
    const Level next = number + 1 < g.level_count ? g.levels[number + 1] : Level{{}, g.input_pixels, g.taps};
    const int row_pixels = level.shape[g.rank - 1], rows = (next.first_pixel - level.first_pixel) / row_pixels;
    const Index row = std::lround(rows * (tap - level.first_tap) / (next.first_tap - level.first_tap));
    const Index plane = static_cast<Index>(share) * planes_.group_stride();
    return static_cast<int>(plane + (level.first_pixel + row * row_pixels) * planes_.pixel_stride());
  }

  void FillBand(int64_t number, Extent band, Worker& worker) {
    const Unit unit = UnitAt(number, number);
    if (OwnersClear()) std::fill(unit.dx + band.first, unit.dx + band.end, 0.f);
    for (int64_t stretch = 0; stretch < stretches_ && band.first < band.end; ++stretch) {
      const Extent reached = extents_[number * stretches_ + stretch];
      if (reached.end <= band.first || reached.first >= band.end) continue;
      const bool within = reached.first >= band.first && reached.end <= band.end;
      ForEachBlock(unit, StretchAt(stretch), false, worker, [&](const Block& block, const CellBlock& cells) {
        locator_.loops().scatter(cells, GatherCotangent(unit, block, worker), unit.dx, within ? nullptr : &band);
      });
    }
  }

  // Calls body(block, its cells) for some output pixels of a unit.
  template <class Body>
  void ForEachBlock(const Unit& unit, Range pixels, bool slopes, const Worker& worker, const Body& body) {
    const int64_t begin = unit.image * p_.geometry.output_pixels + pixels.first;
    locator_.blocks().ForEach(begin, begin + pixels.count, [&](const Block& block) {
      const auto cells = gave_up_ ? std::nullopt : locator_.Find(block, unit.groups.first, slopes, worker.cells);
      cells ? body(block, *cells) : void(gave_up_ = true);
    });
  }

  // `gather` sums its taps, so they all have their pixel's cotangent.
  const float* GatherCotangent(const Unit& unit, const Block& block, const Worker& worker) const {
    const int64_t start =
        p_.y.Start(unit.image) + Index{block.first} * p_.channels + unit.groups.first * p_.group_width();
    FetchRowsAhead<false>(p_.y.data, p_.y.dtype, start + Index{block.count} * p_.channels, block.count, part_channels_,
                          p_.channels);
    if (!worker.widened) return static_cast<const float*>(p_.y.At(start));
    routines_.sampling.read_rows(p_.y.dtype, p_.y.At(start), p_.channels, block.count, part_channels_,
                                 {worker.widened, part_channels_});
    return worker.widened;
  }

  void CheckCotangent(const float* cotangent, const Block& block) {
    const Index width = part_channels_ * (product_ ? p_.sizes.taps : 1);
    if (!routines_.sampling.are_finite({cotangent, CotangentStride()}, block.count, width)) gave_up_ = true;
  }

  void Differentiate(const Unit& unit, const Block& block, const CellBlock& cells, const float* cotangent,
                     float* columns, float* dx, const Worker& worker) {
    if (!locator_.loops().differentiate(cells, unit.x, cotangent, columns, dx, worker.dots, worker.doffset,
                                        worker.dmask))
      gave_up_ = true;
    if (p_.doffset) locator_.Write(worker.doffset, block, unit.groups.first, p_.sizes.rank, p_.doffset);
    if (p_.dmask) locator_.Write(worker.dmask, block, unit.groups.first, 1, p_.dmask);
  }

  const Problem p_;
  const Routines<float> routines_;
  const Planes planes_;
  const int part_groups_, part_channels_, parts_;
  const int64_t units_;
  const bool in_rounds_;
  const CellLocator locator_;
  const Frontier frontier_;
  const std::unique_ptr<Product<float>> product_;
  const int64_t stretch_pixels_, stretches_;
  Extent* const extents_;  // [unit][stretch]
  const int64_t slots_;    // for copied planes: one for each thread, or in two rounds for each unit
  float *const x_copies_, *const dx_copies_;
  // Each image has a dkernel of its own until its wave ends. They are then added in order.
  const int64_t wave_images_;
  double* const image_dkernels_;
  LongSum<float> dkernel_;
  std::vector<Worker> workers_;
  std::atomic<bool> gave_up_{false};
};

// A convolution's unit is never divided, so it needs many units. Each must be long enough to repay its own dkernel,
// and wide enough to repay packing the cotangent again.
//
// A call without x may be a transposed convolution's forward pass, whose bits must not depend on the batch.
bool SuitsProducts(const Problem& p) {
  constexpr int64_t kLeastUnits = 16, kMostKernelSize = 1 << 19;
  const bool one_small_kernel = p.run_length == p.images && p.kernel.example_size <= kMostKernelSize;
  const bool long_units = p.geometry.output_pixels >= std::max(PartProduct::kTileRows, 2 * p.sizes.features);
  const bool wide_units = 8 * p.sizes.taps * p.group_width() >= p.sizes.features;
  return p.x && (p.dx || p.doffset || p.dmask) && p.sizes.feature_groups == 1 && one_small_kernel &&
         p.images * p.groups >= kLeastUnits && long_units && wide_units;
}

Results Takes(const Problem& problem, const InstructionSet&) {
  if (problem.forward || !SuitsLoops(problem)) return 0;
  // dmask alone may be a correlation's forward result, whose bits must not depend on a NaN elsewhere in the batch.
  if (problem.results() == kDmask) return 0;
  const Problem p = FoldBatch(problem);
  if (p.doffset.shared || p.dmask.shared || (p.dx && (p.dx.examples != p.images || HasLongSums(p)))) return 0;
  if (!(CanStay(p) || RepaysCopy(p, 0.5)) || (p.kernel && !SuitsProducts(p))) return 0;
  return kGradients & ~kDbias;
}

}  // namespace
}  // namespace planes

extern constexpr Pass kPlanesBackward = PassOf<planes::Backward>::Named("planes", planes::Takes);

}  // namespace jax_deform::cpu
