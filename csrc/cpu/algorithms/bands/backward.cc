// The backward pass for `gather` and for narrow convolutions. A thread visits a sample once for all of its gradients,
// and nothing passes from core to core.
//
// A unit is one part of the groups of one image. With enough units, a task takes a whole unit. With too few, each
// unit's dx is cut into bands (see engine/reach.h), and its output pixels into strips of consecutive pixels. A first
// round notes each strip's reach. Then each task has a band of dx and a share of the strips. The task computes the
// other gradients for its own strips, and adds to its band from every strip that reaches the band. For a convolution,
// that repeats some products near the band's ends.
#include <numeric>
#include <optional>

#include "cpu/algorithm.h"
#include "cpu/algorithms/bands/division.h"
#include "cpu/algorithms/bands/group_copies.h"
#include "cpu/algorithms/bands/part_product.h"
#include "cpu/engine/reach.h"
#include "cpu/samples/folded_batch.h"
#include "cpu/samples/frontier.h"
#include "cpu/samples/terms.h"

namespace jax_deform::cpu {
namespace bands {
namespace {

constexpr int kMostStrips = 1024;  // of one unit

template <class T>
class Backward {
 public:
  Backward(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(FoldBatch(problem)),
        routines_{instructions},
        copies_(p_, Divide(p_, threads).copies),
        sampler_(p_, routines_, copies_.layout(), Divide(p_, threads).part_groups, arena),
        part_channels_(sampler_.part_groups() * p_.group_width()),
        parts_(p_.groups / sampler_.part_groups()),
        units_(p_.images * parts_),
        frontier_(p_.geometry, 2 * part_channels_ * sizeof(T)),
        product_(MakeProduct(p_.sizes, routines_, true, part_channels_)),
        strip_pixels_(RoundUp<int64_t>(CeilDiv<int64_t>(p_.geometry.output_pixels, kMostStrips), TilePixels())),
        strips_(CeilDiv<int64_t>(p_.geometry.output_pixels, strip_pixels_)),
        segments_(p_.dkernel ? std::min(SegmentsForKernel(p_), strips_) : strips_),
        bands_(CountBands(threads)),
        reaches_(arena.Take<Reach>(bands_ > 1 ? units_ * strips_ : 0)),
        random_corners_(arena.Take<int>(bands_ > 1 ? units_ * strips_ : 0)),
        x_copies_(copies_.Take(ReadsX() ? (bands_ > 1 ? units_ : threads) * sampler_.part_groups() : 0, arena)),
        dx_copies_(copies_.Take(p_.dx ? (bands_ > 1 ? units_ : threads) * sampler_.part_groups() : 0, arena)),
        wave_images_(p_.dkernel ? std::min<int64_t>(p_.images, ImagesPerWave(threads)) : p_.images),
        segment_dkernels_(arena.Take<T>(std::max(wave_images_ * segments_ * p_.dkernel.size(), RoomForSegments(p_)))),
        dkernel_(p_.dkernel.size(), p_.dkernel ? p_.images * segments_ : 0, arena),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Problem& p) {
    const int useful = cpu::UsefulThreads(p);
    return p.dkernel ? std::min<int64_t>(useful, p.images * p.groups * SegmentsForKernel(p)) : useful;
  }
  const char* product_name() const { return NameOf(product_); }

  bool Run(Team& team) {
    sampler_.Prepare(CotangentStride(), product_ ? part_channels_ : 0);
    if (!OwnersClear()) Clear(team, p_.dx);
    Clear(team, p_.dkernel);
    dkernel_.Begin(p_.dkernel.data, team);
    ForEachSharedCopy(ReadsX(), team, [&](const Unit& first, Range pixels) {
      copies_.CopyIn(routines_.conversions, p_.x, first.image, {0, p_.groups}, pixels, first.x_copy);
    });
    if (bands_ > 1 && p_.dx) FindReaches(team);
    for (int64_t first = 0; first < p_.images; first += wave_images_)
      RunWave(first, std::min(wave_images_, p_.images - first), team);
    ForEachSharedCopy(static_cast<bool>(p_.dx), team, [&](const Unit& first, Range pixels) {
      copies_.CopyOut(routines_.conversions, first.dx, p_.dx, first.image, {0, p_.groups}, pixels);
    });
    dkernel_.End(p_.dkernel.size(), team);
    return true;
  }

 private:
  struct Unit {
    int64_t number, image;
    Range groups;
    T *x_copy, *dx;
  };

  struct Worker {
    typename Sampler<T>::Scratch sampling;
    T* widened;  // a block of the half-precision cotangent of `gather`
    std::optional<PartProduct<T>> product;
  };

  // What to compute on a visit to some output pixels.
  struct Visit {
    bool gradients;    // all but dx
    bool scatter;      // dx
    const Band* band;  // null if every corner is this task's
  };

  int TilePixels() const { return product_ ? PartProduct<T>::kTileRows : sampler_.block_pixels(); }
  bool ReadsX() const { return p_.doffset || p_.dmask || p_.dkernel; }

  // Bands need the copies of all the units at once, so with copies there must be fewer units than threads.
  int CountBands(int threads) const {
    if (Efficiency(units_, threads) >= 0.75 || (copies_.used() && units_ >= threads)) return 1;
    int bands = static_cast<int>(CeilDiv<int64_t>(threads, units_));
    while (Efficiency(units_ * bands, threads) < 0.8) ++bands;
    return static_cast<int>(std::min<int64_t>(bands, segments_));
  }

  // A wave is the images whose segments' sums are held at once. Its units fill all the threads a whole number of times.
  int64_t ImagesPerWave(int threads) const {
    constexpr int64_t kWaveElements = 1 << 18;
    const int64_t least = segments_ > 1 ? p_.images : threads / std::gcd(threads, parts_);
    return least * std::max<int64_t>(kWaveElements / (least * p_.dkernel.size()), 1);
  }

  Worker TakeWorker(Arena& arena) const {
    const bool widens = !product_ && p_.y.dtype != kDtypeOf<T>;
    Worker worker{sampler_.Take(arena, ReadsX()), arena.Take<T>(widens ? Index{TilePixels()} * part_channels_ : 0), {}};
    if (product_) worker.product.emplace(p_, routines_, *product_, part_channels_, arena);
    return worker;
  }

  Index CotangentStride() const {
    if (product_) return PartProduct<T>::ColumnStride(p_, part_channels_);
    return p_.y.dtype == kDtypeOf<T> ? p_.channels : part_channels_;
  }

  // Whether a unit's dx is one range of memory. Each owner then clears its band just before it adds to the band.
  bool OwnersClear() const { return copies_.used() || parts_ == 1; }
  Index UnitSize() const {
    return copies_.used() ? sampler_.part_groups() * copies_.layout().group_stride : p_.dx.example_size;
  }

  // With bands, each unit has copies of its own. Otherwise each worker has.
  Unit UnitAt(int64_t number, int worker) const {
    const int64_t image = number / parts_, copy = (bands_ > 1 ? number : worker) * UnitSize();
    const Range groups{static_cast<int>(number % parts_) * sampler_.part_groups(), sampler_.part_groups()};
    T* const dx = p_.dx ? static_cast<T*>(p_.dx.At(p_.dx.Start(image) + groups.first * p_.group_width())) : nullptr;
    return {number, image, groups, x_copies_ ? x_copies_ + copy : nullptr, dx_copies_ ? dx_copies_ + copy : dx};
  }

  // If several tasks share each copy, calls copy(an image's first unit, some pixels) over the whole batch.
  template <class Copy>
  void ForEachSharedCopy(bool wanted, Team& team, const Copy& copy) const {
    const int64_t pixels = p_.geometry.input_pixels, images = wanted && copies_.used() && bands_ > 1 ? p_.images : 0;
    ForEachChunk(team, images * pixels, p_.channels * sizeof(T), [&](int64_t begin, int64_t end) {
      ForEachImage(pixels, begin, end,
                   [&](const Span& span) { copy(UnitAt(span.image * parts_, 0), Range{span.first, span.count}); });
    });
  }

  Range StripAt(int64_t strip) const {
    const int64_t first = strip * strip_pixels_;
    return {static_cast<int>(first), static_cast<int>(std::min(strip_pixels_, p_.geometry.output_pixels - first))};
  }

  // The work of some output pixels of a unit, in channels sampled. Locating a sample costs as much as a few channels.
  int64_t Elements(int64_t pixels) const {
    return pixels * p_.sizes.taps * (part_channels_ + 8 * sampler_.part_groups());
  }

  // Calls body(number, worker) for each of `count` pieces of work, in tasks that are large enough to repay taking them.
  template <class Body>
  void RunInTasks(int64_t count, int64_t elements_each, Team& team, const Body& body) {
    constexpr int64_t kTaskElements = 1 << 14;
    const int64_t per_task = CeilDiv(kTaskElements, elements_each);
    team.Run(CeilDiv(count, per_task), [&](int64_t task, int worker) {
      for (int64_t i = task * per_task; i < std::min((task + 1) * per_task, count); ++i) body(i, worker);
    });
  }

  void FindReaches(Team& team) {
    RunInTasks(units_ * strips_, Elements(strip_pixels_), team, [&](int64_t i, int worker) {
      Reach reach;
      ForEachBlock(UnitAt(i / strips_, worker), StripAt(i % strips_), false, workers_[worker],
                   [&](const LocatedBlock<T>& block) {
                     reach.Add(sampler_.Reach(block));
                     random_corners_[i] = RandomCorner<T>(block, i);
                   });
      reaches_[i] = reach;
    });
  }

  void RunWave(int64_t first_image, int64_t images, Team& team) {
    const int64_t size = p_.dkernel.size();
    RunInTasks(images * parts_ * bands_, bands_ > 1 ? INT32_MAX : Elements(p_.geometry.output_pixels) + UnitSize() / 8,
               team, [&](int64_t i, int worker) {
                 const int64_t unit = i / bands_;
                 T* const dkernels = size ? segment_dkernels_ + unit / parts_ * segments_ * size : nullptr;
                 RunBand(UnitAt(first_image * parts_ + unit, worker), static_cast<int>(i % bands_), dkernels,
                         workers_[worker]);
               });
    ForEachChunk(team, size, images * segments_ * sizeof(T), [&](int64_t begin, int64_t end) {
      for (int64_t i = 0; i < images * segments_; ++i)
        dkernel_.Add(begin, segment_dkernels_ + i * size + begin, end - begin);
    });
  }

  int BandStart(const Unit& unit, int band) const {
    if (band == 0 || band == bands_) return band ? static_cast<int>(UnitSize() / sampler_.scale()) : 0;
    int corners[kMostStrips], *const quantile = corners + strips_ * band / bands_;
    std::nth_element(corners, quantile, std::copy_n(random_corners_ + unit.number * strips_, strips_, corners));
    return *quantile;
  }

  void RunBand(const Unit& unit, int number, T* dkernels, Worker& worker) {
    const Range all_pixels{0, p_.geometry.input_pixels};
    const bool whole = bands_ == 1;
    const Band band = p_.dx ? Band{BandStart(unit, number), BandStart(unit, number + 1)} : Band{};
    if (whole && ReadsX())
      copies_.CopyIn(routines_.conversions, p_.x, unit.image, unit.groups, all_pixels, unit.x_copy);
    if (p_.dx && OwnersClear())
      std::fill(unit.dx + band.first * sampler_.scale(), unit.dx + band.end * sampler_.scale(), T{0});
    if (worker.product) worker.product->Begin(unit.groups.first * p_.group_width());

    for (int64_t segment = 0; segment < segments_; ++segment) {
      const bool is_own = ReadsX() && segment * bands_ / segments_ == number;
      for (int64_t strip = strips_ * segment / segments_; strip < strips_ * (segment + 1) / segments_; ++strip) {
        const Reach reach = whole || !p_.dx ? Reach{band.first, band.end} : reaches_[unit.number * strips_ + strip];
        const Visit visit{is_own, reach.Meets(band.first, band.end),
                          reach.LiesIn(band.first, band.end) ? nullptr : &band};
        if (visit.gradients || visit.scatter) VisitStrip(unit, StripAt(strip), visit, worker);
      }
      if (is_own && dkernels) worker.product->TakeSum(dkernels + segment * p_.dkernel.size());
    }
    if (whole && p_.dx) copies_.CopyOut(routines_.conversions, unit.dx, p_.dx, unit.image, unit.groups, all_pixels);
  }

  void VisitStrip(const Unit& unit, Range strip, const Visit& visit, Worker& worker) const {
    for (Range tile{strip.first, 0}; (tile.first += tile.count) < strip.first + strip.count;) {
      tile.count = std::min(product_ ? TilePixels() : INT32_MAX, strip.first + strip.count - tile.first);
      const Rows<T> columns = product_ ? worker.product->ColumnCotangent(unit.image, tile) : Rows<T>{};
      ForEachBlock(unit, tile, visit.gradients, worker,
                   [&](LocatedBlock<T>& block) { VisitBlock(unit, block, visit, columns, worker); });
      if (visit.gradients && p_.dkernel) worker.product->AddTile(tile.count);
    }
  }

  template <class Body>
  void ForEachBlock(const Unit& unit, Range pixels, bool in_detail, const Worker& worker, const Body& body) const {
    const int64_t begin = unit.image * p_.geometry.output_pixels + pixels.first;
    sampler_.ForEachBlock(begin, begin + pixels.count, unit.groups.first, in_detail, worker.sampling, body);
  }

  // A convolution's `columns` hold the cotangent of the block's tile, and get the samples in its place.
  void VisitBlock(const Unit& unit, LocatedBlock<T>& block, const Visit& visit, Rows<T> columns,
                  const Worker& worker) const {
    const T* const cotangent = product_ ? columns[block.row] : GatherCotangent(unit, block, worker);
    const bool finite = visit.scatter && IsFinite(block, cotangent, worker);
    const bool together = visit.gradients && finite && (!visit.band || Contains(*visit.band, sampler_.Reach(block)));
    if (visit.scatter && !visit.band) FetchFrontier<true>(block, unit.dx, kDtypeOf<T>);
    if (visit.scatter && !together) sampler_.Scatter(block, cotangent, unit.dx, visit.band, !finite, worker.sampling);
    if (visit.gradients)
      Differentiate(unit, block, cotangent, p_.dkernel ? columns[block.row] : nullptr, together ? unit.dx : nullptr,
                    worker);
  }

  bool IsFinite(const LocatedBlock<T>& block, const T* cotangent, const Worker& worker) const {
    if (!sampler_.IsFinite(block)) return false;
    return product_ ? worker.product->is_finite()
                    : routines_.conversions.are_moderate({cotangent, CotangentStride()}, block.count, part_channels_);
  }

  void Differentiate(const Unit& unit, const LocatedBlock<T>& block, const T* cotangent, T* columns, T* dx,
                     const Worker& worker) const {
    const Dtype dtype = unit.x_copy ? kDtypeOf<T> : p_.x.dtype;
    const void* const x =
        unit.x_copy ? unit.x_copy : p_.x.At(p_.x.Start(unit.image) + unit.groups.first * p_.group_width());
    FetchFrontier<false>(block, x, dtype);
    sampler_.Differentiate(block, dtype, x, cotangent, columns, dx, worker.sampling);
    sampler_.Write(block, worker.sampling.gradients.doffset, p_.sizes.rank, p_.doffset);
    sampler_.Write(block, worker.sampling.gradients.dmask, 1, p_.dmask);
  }

  template <bool kWrite>
  void FetchFrontier(const Block& block, const void* image, Dtype dtype) const {
    const ImageLayout layout = copies_.layout();
    const int pieces = copies_.used() ? sampler_.part_groups() : 1;
    for (int i = 0; i < pieces; ++i) {
      frontier_.Fetch<kWrite>(block, static_cast<const char*>(image) + i * layout.group_stride * SizeOf(dtype), dtype,
                              part_channels_ / pieces, layout.pixel_stride);
    }
  }

  // `gather` sums its taps, so all the taps of a window have their output pixel's cotangent.
  const T* GatherCotangent(const Unit& unit, const Block& block, const Worker& worker) const {
    const int64_t start =
        p_.y.Start(unit.image) + Index{block.first} * p_.channels + unit.groups.first * p_.group_width();
    FetchRowsAhead<false>(p_.y.data, p_.y.dtype, start + Index{block.count} * p_.channels, block.count, part_channels_,
                          p_.channels);
    if (!worker.widened) return static_cast<const T*>(p_.y.At(start));
    routines_.conversions.read_rows(p_.y.dtype, p_.y.At(start), p_.channels, block.count, part_channels_,
                                    {worker.widened, part_channels_});
    return worker.widened;
  }

  const Problem p_;
  const Routines<T> routines_;
  const GroupCopies<T> copies_;
  Sampler<T> sampler_;
  const int part_channels_, parts_;
  const int64_t units_;
  const Frontier frontier_;
  const std::unique_ptr<Product<T>> product_;
  const int64_t strip_pixels_, strips_, segments_;
  const int bands_;
  Reach* const reaches_;       // [unit][strip]
  int* const random_corners_;  // [unit][strip]
  T *const x_copies_, *const dx_copies_;
  const int64_t wave_images_;
  T* const segment_dkernels_;  // [image of the wave][segment]. They are added in order when the wave ends.
  LongSum<T> dkernel_;
  std::vector<Worker> workers_;
};

// Each unit packs the cotangent for itself and has its own dkernel, so it must be wide and long enough to repay those.
// Bands repeat products, which is cheap only in a narrow layer. So a wider layer must have enough units to need few
// bands.
bool SuitsProducts(const Problem& p) {
  constexpr int64_t kManyUnits = 16, kMostKernelSize = 1 << 19, kNarrowProduct = 1024;
  const int64_t width = p.group_width(), features = p.sizes.features;
  const bool one_small_kernel = p.run_length == p.images && p.kernel.example_size <= kMostKernelSize;
  const bool long_units = p.geometry.output_pixels >= std::max<int64_t>(kRowsPerTerm, 2 * features);
  const bool wide_units = 8 * p.sizes.taps * width >= features && width <= kMostPartChannels;
  const bool many_units = p.images * p.groups >= kManyUnits && !p.options.ignores_batch;
  return (p.dx || p.doffset || p.dmask) && p.sizes.feature_groups == 1 && one_small_kernel && long_units &&
         wide_units && (many_units || width * features <= kNarrowProduct);
}

Results Takes(const Problem& problem, const InstructionSet&) {
  if (problem.forward || problem.plain()) return 0;
  const Problem p = FoldBatch(problem);
  if (p.doffset.shared || p.dmask.shared || (p.dx && (p.dx.examples != p.images || HasLongSums(p)))) return 0;
  if ((NeedsCopies(p) && !RepaysCopy(p, 0.5)) || (p.kernel && !SuitsProducts(p))) return 0;
  return kGradients & ~kDbias;
}

}  // namespace
}  // namespace bands

extern constexpr Algorithm<Problem> kBands =
    AlgorithmOf<bands::Backward<float>, bands::Backward<double>>::Named("bands", bands::Takes, Role::kTakesSomeBatches);

}  // namespace jax_deform::cpu
