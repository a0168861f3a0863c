// Sums the crowded pixels of dx again in double, whichever algorithm made dx. runtime/crowds.h says what a crowd is.
//
// All the crowds of a series are summed in one visit to its samples, so the time is linear. There is always room for
// their sums, because each crowd uses up thousands of the series' terms.
#include <numeric>
#include <utility>

#include "cpu/algorithm.h"
#include "cpu/algorithms/crowds/polls.h"
#include "cpu/engine/sampler.h"
#include "cpu/product/product.h"
#include "cpu/samples/folded_batch.h"

namespace jax_deform::cpu {
namespace {

class CrowdPatcher {
 public:
  CrowdPatcher(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(FoldBatch(problem)),
        routines_{instructions},
        doubles_{instructions},
        polls_(p_, instructions),
        series_images_(SeriesImages(p_)),
        series_keys_(polls_.per_series() * p_.geometry.corners()),
        series_at_once_(std::clamp<int64_t>(Crowds::kMostKeys / series_keys_, 1, p_.images / series_images_)),
        crowds_(series_at_once_ * series_keys_, MostSums(), arena),
        sampler_(p_, routines_, {p_.groups, 1}, PartGroups(p_), arena),  // In this layout, a corner's index is its key.
        product_(MakeProduct(p_.sizes, routines_, true)),
        kernel_(arena.Take<float>(product_ ? product_->packed_kernel_size() : 0)),
        tile_rows_(std::clamp(kTileElements / (p_.sizes.column_size() + p_.sizes.features), 1, kMaxTileRows)),
        workers_(ForEachThread(threads, [&] { return TakeWorker(arena); })) {}

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return ""; }

  bool Run(Team& team) {
    const int64_t series = p_.images / series_images_, polls = polls_.per_series();
    for (int64_t first = 0; first < series; first += series_at_once_) {
      const int64_t count = std::min(series_at_once_, series - first);
      const std::vector<int64_t> keys =
          crowds_.Find(count * polls, team, [&](int64_t begin, int64_t end, int, const auto& count_key) {
            polls_.Run(first * polls + begin, first * polls + end, count_key);
          });
      if (keys.empty()) continue;
      sampler_.Prepare(0, 0);
      for (int64_t i = first; i < first + count; ++i) {
        const int64_t lowest = series_images_ == 1 ? FirstKey(p_, i) : 0;
        const int64_t* const begin = std::lower_bound(keys.data(), keys.data() + keys.size(), lowest);
        const int64_t* const end = std::lower_bound(begin, keys.data() + keys.size(), lowest + KeysInSeries());
        if (begin < end) SumSeries(i * series_images_, begin, end - begin, team);
      }
    }
    return true;
  }

 private:
  static constexpr int kTileElements = 1 << 16;

  struct Worker {
    Sampler<float>::Scratch sampling;
    Rows<float> cotangent, dcolumns;  // of a tile
    float *packed_cotangent, *scratch;
    double *term, *channels;
  };

  int64_t KeysInSeries() const { return (series_images_ == 1 ? p_.dx.example_size : p_.dx.size()) / p_.group_width(); }
  int64_t MostSums() const { return std::min(Crowds::MostCrowds(series_keys_), KeysInSeries()) * p_.group_width(); }

  Worker TakeWorker(Arena& arena) const {
    const Index features = p_.sizes.features, column = product_ ? p_.sizes.column_size() : 0;
    const int capacity = RoundUp(tile_rows_, 2);  // The paired product takes two rows at a time.
    return {sampler_.Take(arena, false),
            {arena.Take<float>(capacity * features), features},
            {arena.Take<float>(capacity * column), column},
            arena.Take<float>(product_ ? capacity * product_->packed_cotangent_size() : 0),
            arena.Take<float>(product_ ? product_->scratch_size() : 0),
            arena.Take<double>(std::max<Index>(features, p_.group_width())),
            arena.Take<double>(p_.group_width())};
  }

  // A convolution's terms are linear in the cotangent. So a crowd may sum the weighted cotangents of each tap, and be
  // multiplied by the kernel only at the end. For wide groups that is quicker, but it takes more room and one kernel.
  bool MultipliesLast(int64_t crowds) const {
    constexpr int kWideGroup = 16;
    return product_ && p_.group_width() >= kWideGroup && series_images_ <= p_.run_length &&
           crowds * p_.sizes.taps * p_.sizes.features <= Crowds::kSmallSums;
  }

  void SumSeries(int64_t first_image, const int64_t* keys, int64_t count, Team& team) {
    const bool last = MultipliesLast(count);
    const int64_t pixels = p_.geometry.output_pixels, images = std::min(series_images_, p_.run_length);
    crowds_.Begin(keys, count, last ? p_.sizes.taps * p_.sizes.features : p_.group_width(), images * pixels, team);
    for (int64_t image = first_image; image < first_image + series_images_; image += images) {
      team.Run(product_ && !last ? product_->pack_tasks() : 0, [&](int task, int worker) {
        product_->PackKernel(task, true, p_.kernel.dtype, p_.kernel.At(p_.kernel.Start(image)), kernel_,
                             workers_[worker].scratch);
      });
      crowds_.Add(images * pixels, team, [&](int64_t begin, int64_t end, int worker, const auto& sums_of) {
        for (; begin < end; begin += tile_rows_) {
          ForEachImage(pixels, image * pixels + begin, image * pixels + std::min(begin + tile_rows_, end),
                       [&](const Span& tile) { AddTile(tile, last, sums_of, workers_[worker]); });
        }
      });
    }
    crowds_.End(team, [&](int64_t key, const double* sums, int worker) {
      if (last) sums = TimesKernel(sums, first_image, static_cast<int>(key % p_.groups), workers_[worker]);
      doubles_.conversions.write(sums, p_.group_width(), p_.dx.dtype, p_.dx.At(key * p_.group_width()));
    });
  }

  void ReadCotangent(const Span& tile, bool multiply, const Worker& worker) const {
    const Index features = p_.sizes.features;
    routines_.conversions.read_rows(p_.y.dtype, p_.y.At(p_.y.Start(tile.image) + tile.first * features), features,
                                    tile.count, features, worker.cotangent);
    if (!multiply) return;
    const Product<float>::Cotangent cotangent{worker.cotangent, worker.packed_cotangent, RoundUp(tile_rows_, 2)};
    product_->PackCotangent(cotangent, 0, tile.count);
    product_->ColumnGradient(kernel_, cotangent, 0, tile.count, worker.dcolumns);
  }

  // Calls body(sample, its corner's sums, that corner's weight) for each corner of the block that lies in a crowd.
  template <class SumsOf, class Body>
  static void ForEachCrowdedCorner(const Footprints<float>& f, int64_t first_key, const SumsOf& sums_of,
                                   const Body& body) {
    // In a crowd, one sample after another has the same corners. So each corner remembers the sums of its last key.
    struct Remembered {
      int64_t key;
      double* sums;
    } remembered[kMaxSupport * kMaxSupport * kMaxSupport];
    std::fill_n(remembered, f.row_count * f.support, Remembered{-1, nullptr});
    for (int s = 0; s < f.count; ++s) {
      for (int row = 0; row < f.row_count; ++row) {
        for (int step = 0; step < f.support; ++step) {
          const double weight = double{f.rows[row].weight[s]} * f.across[step].weight[s];
          if (!(std::abs(weight) > 0)) continue;  // The weight is 0, or it is NaN because the offset is not finite.
          const int64_t key = first_key + (f.rows[row].element[s] + f.Step(step, s)) * f.scale;
          Remembered& last = remembered[row * f.support + step];
          if (key != last.key) last = {key, sums_of(key)};
          if (last.sums) body(s, last.sums, weight * f.mask[s]);
        }
      }
    }
  }

  template <class SumsOf>
  void AddTile(const Span& tile, bool multiplies_last, const SumsOf& sums_of, const Worker& worker) const {
    const bool has_columns = product_ && !multiplies_last;
    const int taps = p_.sizes.taps, length = multiplies_last ? p_.sizes.features : p_.group_width();
    const int64_t begin = tile.image * p_.geometry.output_pixels + tile.first;
    const float* widened = nullptr;  // what `worker.term` holds in double. Most tiles never need their cotangent.
    for (int part = 0; part < p_.groups; part += sampler_.part_groups()) {
      sampler_.ForEachBlock(
          begin, begin + tile.count, part, true, worker.sampling, [&](const LocatedBlock<float>& block) {
            int current = -1, tap = 0;
            const auto turn_to = [&](int s) {
              if (!widened) ReadCotangent(tile, has_columns, worker);
              const int pixel = block.row + s / block.samples.count,
                        sample = block.samples.first + s % block.samples.count;
              current = s, tap = sample % taps;
              const float* cotangent =
                  has_columns ? worker.dcolumns[pixel] + tap * p_.channels : worker.cotangent[pixel];
              if (!multiplies_last) cotangent += sample / taps * length;
              if (std::exchange(widened, cotangent) != cotangent)
                doubles_.conversions.read(Dtype::kFloat32, cotangent, length, worker.term);
            };
            ForEachCrowdedCorner(block, FirstKey(p_, tile.image) + part, sums_of,
                                 [&](int s, double* sums, double weight) {
                                   if (s != current) turn_to(s);
                                   doubles_.products.add_scaled(weight, worker.term, length,
                                                                sums + (multiplies_last ? Index{tap} * length : 0));
                                 });
          });
    }
  }

  // From each tap's sum of cotangents to the gradient of one group's channels.
  const double* TimesKernel(const double* sums, int64_t image, int group, const Worker& worker) const {
    const int features = p_.sizes.features, inputs = p_.channels / p_.sizes.feature_groups,
              outputs = features / p_.sizes.feature_groups;
    std::fill_n(worker.channels, p_.group_width(), 0.0);
    for (int64_t tap = 0; tap < p_.sizes.taps; ++tap, sums += features) {
      for (int i = 0; i < p_.group_width(); ++i) {
        const int channel = group * p_.group_width() + i, first = channel / inputs * outputs;
        const int64_t row = p_.kernel.Start(image) + (tap * inputs + channel % inputs) * features;
        doubles_.conversions.read(p_.kernel.dtype, p_.kernel.At(row + first), outputs, worker.term);
        worker.channels[i] += std::inner_product(worker.term, worker.term + outputs, sums + first, 0.0);
      }
    }
    return worker.channels;
  }

  const Problem p_;
  const Routines<float> routines_;
  const Routines<double> doubles_;
  const Polls polls_;
  const int64_t series_images_;
  const int64_t series_keys_;  // the most keys that one series' polls count
  const int64_t series_at_once_;
  Crowds crowds_;
  Sampler<float> sampler_;
  const std::unique_ptr<Product<float>> product_;
  float* const kernel_;
  const int tile_rows_;
  std::vector<Worker> workers_;
};

Results Takes(const Problem& p, const InstructionSet&) {
  const Geometry& g = p.geometry;
  // Without offsets, windows that move over zeros are evenly spread, so the shapes show how long each sum is.
  bool even = p.plain();
  for (int axis = 0; axis < g.rank; ++axis) even &= g.strides[axis] > 0 && g.boundary[axis] == Boundary::kZeros;
  return MayHaveCrowds(p) && !FlushesAgainstCrowds(p) && !even ? kDx : 0;
}

}  // namespace

extern constexpr Algorithm<Problem> kCrowds = AlgorithmOf<CrowdPatcher>::Named("crowds", Takes, Role::kPatches);

}  // namespace jax_deform::cpu
