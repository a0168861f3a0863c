// Sums the crowded pixels of dx again, whichever pass made dx. runtime/crowds.h says what a crowd is.
//
// A convolution's terms are linear in the cotangent. So a crowd sums the weighted cotangents for each tap, and is
// multiplied by the kernel only once.
#include "cpu/runtime/crowds.h"

#include <numeric>
#include <utility>

#include "cpu/pass.h"
#include "cpu/samples/folded_batch.h"
#include "cpu/samples/terms.h"

namespace jax_deform::cpu {
namespace {

int64_t SeriesSamples(const Problem& p) { return SeriesImages(p) * p.geometry.output_pixels * p.geometry.taps; }

// A key numbers one group of one pixel of dx, in the order of memory.
class CrowdPass {
 public:
  CrowdPass(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(FoldBatch(problem)),
        g_(p_.geometry),
        routines_{instructions},
        wide_{instructions},
        spacing_(g_.cubic ? kPollSpacing >> (g_.rank + 1) : kPollSpacing),
        series_images_(SeriesImages(p_)),
        series_polls_(CeilDiv<int64_t>(SeriesSamples(p_), spacing_) * p_.groups),
        series_at_once_(
            std::clamp<int64_t>(Crowds::kMostKeys / (series_polls_ * Corners()), 1, p_.images / series_images_)),
        // With a kernel for each image, the products cannot wait until the end.
        multiplies_last_(p_.kernel && (series_images_ == 1 || p_.run_length == p_.images)),
        crowds_(series_at_once_ * series_polls_ * Corners(),
                multiplies_last_ ? int64_t{g_.taps} * p_.sizes.features : p_.group_width(), arena),
        locator_(p_, routines_, arena),
        workers_(ForEachThread(threads, [&] {
          return Worker{locator_.TakePoints(arena, false), arena.Take<double>(p_.sizes.features),
                        arena.Take<double>(p_.sizes.features), arena.Take<double>(p_.group_width())};
        })) {}

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return ""; }

  bool Run(Team& team) {
    const int64_t series = p_.images / series_images_, example_keys = int64_t{g_.input_pixels} * p_.groups;
    for (int64_t first = 0; first < series; first += series_at_once_) {
      const int64_t polls = std::min(series_at_once_, series - first) * series_polls_;
      const std::vector<int64_t> keys =
          crowds_.Find(polls, spacing_, team, [&](int64_t begin, int64_t end, int, const auto& count) {
            Poll(first * series_polls_ + begin, first * series_polls_ + end, count);
          });
      if (!keys.empty()) locator_.Prepare();
      for (int64_t i = first; !keys.empty() && i < first + polls / series_polls_; ++i) {
        const int64_t lowest = series_images_ == 1 ? FirstKey(i) : 0,
                      highest = series_images_ == 1 ? lowest + example_keys : INT64_MAX;
        const auto begin = std::lower_bound(keys.begin(), keys.end(), lowest);
        SumSeries(i * series_images_, keys.data() + (begin - keys.begin()),
                  std::lower_bound(begin, keys.end(), highest) - begin, team);
      }
    }
    return true;
  }

 private:
  struct Worker {
    Points<float> points;
    double *cotangent, *kernel_row, *channels;
  };

  struct Sample {
    int64_t image;
    int pixel[kMaxRank], group, tap;
    const void* offset;  // null in a plain convolution
    bool exists;         // false past the end of the series
  };

  int Corners() const { return PartsPerSample(g_) << g_.rank; }
  int64_t FirstKey(int64_t image) const { return p_.dx.Example(image) * g_.input_pixels * p_.groups; }

  Sample SampleOf(int64_t poll) const {
    const int64_t own = poll % series_polls_;
    const int group = static_cast<int>(own % p_.groups);
    const int64_t number = PolledSample(own / p_.groups, spacing_, group), pixel = number / g_.taps;
    if (number >= SeriesSamples(p_)) return {};
    Sample sample{poll / series_polls_ * series_images_ + pixel / g_.output_pixels,
                  {},
                  group,
                  static_cast<int>(number % g_.taps),
                  nullptr,
                  true};
    Unravel(g_.rank, static_cast<int>(pixel % g_.output_pixels), g_.output_shape, sample.pixel);
    if (p_.plain()) return sample;
    int64_t element = p_.offset.Start(sample.image) + (int64_t{group} * g_.taps + sample.tap) * g_.rank;
    for (int axis = 0; axis < g_.rank; ++axis) element += sample.pixel[axis] * p_.offset.pixel_strides[axis];
    sample.offset = p_.offset.At(element);
    return sample;
  }

  // Each poll misses the cache, so several are fetched at once.
  template <class Count>
  void Poll(int64_t begin, int64_t end, const Count& count) const {
    constexpr int kAtOnce = 16;
    for (Sample samples[kAtOnce]; begin < end; begin += kAtOnce) {
      const int polls = static_cast<int>(std::min<int64_t>(kAtOnce, end - begin));
      for (int i = 0; i < polls; ++i) samples[i] = SampleOf(begin + i), __builtin_prefetch(samples[i].offset);
      for (int i = 0; i < polls; ++i) {
        if (samples[i].exists) CountCorners(samples[i], count);
      }
    }
  }

  template <class Count>
  void CountCorners(const Sample& sample, const Count& count) const {
    double offset[kMaxRank] = {};
    int tap[kMaxRank], along[kMaxRank][4];
    if (sample.offset) wide_.sampling.read(p_.offset.dtype, sample.offset, g_.rank, offset);
    Unravel(g_.rank, sample.tap, g_.kernel_shape, tap);
    const Level& level = g_.LevelOf(sample.tap);
    const int side = g_.cubic ? 4 : 2;
    for (int axis = 0; axis < g_.rank; ++axis) {
      const int base = g_.WindowStart(axis, sample.pixel[axis]) + g_.TapStep(axis, tap[axis]) - g_.cubic;
      for (int i = 0; i < side; i += 2) {
        const auto found = Locate(g_.boundary[axis], base + i, offset[axis], level.shape[axis]);
        along[axis][i] = found.low, along[axis][i + 1] = found.high == found.low && !g_.cubic ? kOutside : found.high;
      }
    }
    const int64_t first_key = FirstKey(sample.image) + sample.group;
    for (int corner = 0; corner < Corners(); ++corner) {
      int64_t pixel = 0;
      for (int axis = 0, digits = corner; axis < g_.rank && pixel >= 0; ++axis, digits >>= side / 2) {
        const int index = along[axis][digits & (side - 1)];
        pixel = index == kOutside ? kOutside : pixel * level.shape[axis] + index;
      }
      if (pixel != kOutside) count(first_key + (level.first_pixel + pixel) * p_.groups);
    }
  }

  void SumSeries(int64_t first_image, const int64_t* keys, int64_t count, Team& team) {
    const int64_t start = first_image * g_.output_pixels;
    const auto add = [&](int64_t begin, int64_t end, int worker, const auto& sums_of) {
      locator_.blocks().ForEach(start + begin, start + end,
                                [&](const Block& block) { AddBlock(block, sums_of, workers_[worker]); });
    };
    crowds_.Sum(keys, count, series_images_ * g_.output_pixels, team, add,
                [&](int64_t key, const double* sums, int number) {
                  const Worker& worker = workers_[number];
                  std::fill_n(worker.channels, p_.group_width(), 0.0);
                  for (int tap = 0; multiplies_last_ && tap < g_.taps; ++tap)
                    AddProduct(first_image, static_cast<int>(key % p_.groups), tap,
                               sums + Index{tap} * p_.sizes.features, 1, worker.channels, worker);
                  wide_.sampling.write(multiplies_last_ ? worker.channels : sums, p_.group_width(), p_.dx.dtype,
                                       p_.dx.At(key * p_.group_width()));
                });
  }

  template <class SumsOf>
  void AddBlock(const Block& block, const SumsOf& sums_of, Worker& worker) const {
    locator_.Find(block, worker.points);
    const cpu::Corners<float> corners = worker.points.corners;
    const int features = p_.sizes.features, width = p_.group_width(), points = locator_.channels().taps;
    const int64_t first_key = FirstKey(block.image), first_cotangent = p_.y.Start(block.image);
    // Where there is a crowd, one sample after another has the same corners.
    struct {
      int64_t key = -1;
      double* sums = nullptr;
    } last[1 << kMaxRank];
    for (int row = 0, s = 0, rows_read = 0; row < block.count; ++row) {
      for (int group = 0; group < p_.groups; ++group) {
        for (int point = 0; point < points; ++point, ++s) {
          for (Index j = 0, at = s; j < 1 << g_.rank; ++j, at += corners.stride) {
            if (corners.pixel[at] == kOutside) continue;
            const int64_t key = first_key + int64_t{corners.pixel[at]} * p_.groups + group;
            if (key != last[j].key) last[j] = {key, sums_of(key)};
            double* const sums = last[j].sums;
            if (!sums) continue;
            if (std::exchange(rows_read, row + 1) <= row)
              wide_.sampling.read(p_.y.dtype, p_.y.At(first_cotangent + Index{block.first + row} * features), features,
                                  worker.cotangent);
            if (multiplies_last_) {
              wide_.products.add_scaled(corners.weight[at], worker.cotangent, features, sums + Index{point} * features);
            } else if (p_.kernel) {
              AddProduct(block.image, group, point, worker.cotangent, corners.weight[at], sums, worker);
            } else {
              wide_.products.add_scaled(corners.weight[at], worker.cotangent + group * width, width, sums);
            }
          }
        }
      }
    }
  }

  // Adds to one group's channels the cotangent times the transposed kernel of one tap.
  void AddProduct(int64_t image, int group, int tap, const double* cotangent, double weight, double* sums,
                  const Worker& worker) const {
    const int features = p_.sizes.features, inputs = p_.channels / p_.sizes.feature_groups,
              outputs = features / p_.sizes.feature_groups;
    for (int i = 0; i < p_.group_width(); ++i) {
      const int channel = group * p_.group_width() + i, first = channel / inputs * outputs;
      const int64_t row = p_.kernel.Start(image) + (int64_t{tap} * inputs + channel % inputs) * features;
      wide_.sampling.read(p_.kernel.dtype, p_.kernel.At(row + first), outputs, worker.kernel_row);
      sums[i] += weight * std::inner_product(worker.kernel_row, worker.kernel_row + outputs, cotangent + first, 0.0);
    }
  }

  const Problem p_;
  const Geometry& g_;
  const Routines<float> routines_;
  const Routines<double> wide_;
  const int spacing_;
  const int64_t series_images_, series_polls_, series_at_once_;
  const bool multiplies_last_;
  Crowds crowds_;
  const Locator<float> locator_;
  std::vector<Worker> workers_;
};

Results Takes(const Problem& p, const InstructionSet&) {
  const Geometry& g = p.geometry;
  // Without offsets, windows that move over zeros are evenly spread, so the shapes show how long each sum is.
  bool even = p.plain();
  for (int axis = 0; axis < g.rank; ++axis) even &= g.strides[axis] > 0 && g.boundary[axis] == Boundary::kZeros;
  return MayHaveCrowds(p) && !BanksAgainstCrowds(p) && !even ? kDx : 0;
}

}  // namespace

extern constexpr Pass kCrowds = PassOf<CrowdPass>::Named("crowds", Takes);

}  // namespace jax_deform::cpu
