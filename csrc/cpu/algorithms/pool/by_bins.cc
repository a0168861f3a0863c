// Pools bin by bin, with channels last. Each bin may have offsets and a mask of its own.
#include "cpu/algorithm.h"
#include "cpu/algorithms/pool/crowded_bins.h"
#include "cpu/runtime/long_sum.h"
#include "cpu/runtime/tiling.h"

namespace jax_deform::cpu {
namespace pool {
namespace {

template <class T>
class ByBins {
 public:
  ByBins(const Pooling& p, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(p),
        routines_{instructions},
        loops_(kPoolLoops[instructions.vector_set]->Of<T>()),
        width_(p.channels / p.groups),
        row_stride_(Index{p.shape[1]} * p.channels),
        long_dx_(p.dx.size(), p.dx ? TermsPerPixel() : 0, arena),
        crowded_(p, routines_, !long_dx_, arena),
        scratch_(ForEachThread(threads, [&] { return Scratch<T>(p, arena); })) {}

  static int UsefulThreads(const Pooling& p) { return pool::UsefulThreads(p); }
  const char* product_name() const { return ""; }

  bool Run(Team& team) {
    sweeps_ = BoxesSpanPlanes() ? p_.bins_per_box() : 1;
    if (p_.y || p_.doffset || p_.dmask) VisitBins(team);
    if (p_.dx) SpreadBins(team), crowded_.Patch(scratch_, team);
    return true;
  }

 private:
  int64_t TermsPerPixel() const {
    return static_cast<int64_t>(std::min(1e18, double{kPixelsPerBin} * p_.images_per_example * p_.bins /
                                                   (int64_t{p_.planes} * p_.shape[0] * p_.shape[1])));
  }

  bool BoxesSpanPlanes() const {
    if (p_.bins < int64_t{p_.box_bins[0]} * p_.box_bins[1]) return false;
    const Starts starts(p_, 0);
    return Bin(p_, starts, 0).plane() != Bin(p_, starts, p_.bins_per_box() - 1).plane();
  }

  Region<T> RegionOf(AxisPixels<T> rows, AxisPixels<T> columns) const {
    return {rows, columns, row_stride_, p_.channels, width_};
  }

  // One group's weighted sums of the pixels from `start` in x.
  void Sum(AxisPixels<T> rows, AxisPixels<T> columns, int64_t start, T scale, T* sums, double* totals) const {
    SumRegion(loops_, RegionOf(rows, columns), p_.x.dtype, p_.x.At(start), scale, sums, totals);
  }

  void VisitBins(Team& team) {
    const int64_t chunk = std::max(1, 2048 / p_.channels) * sweeps_, chunks = CeilDiv<int64_t>(p_.bins, chunk);
    team.Run(p_.images * sweeps_ * chunks, [&](int64_t task, int worker) {
      const int64_t image = task / chunks / sweeps_, sweep = task / chunks % sweeps_, first = task % chunks * chunk;
      const Starts starts(p_, image);
      for (int64_t number = first + sweep; number < std::min<int64_t>(first + chunk, p_.bins); number += sweeps_) {
        const Bin bin(p_, starts, number);
        const int64_t plane = starts.x + Index{bin.plane()} * p_.shape[0] * row_stride_;
        (this->*(p_.y ? &ByBins::Average : &ByBins::Differentiate))(starts, number, bin, plane, scratch_[worker]);
      }
    });
  }

  void Average(const Starts& starts, int64_t number, const Bin& bin, int64_t plane, Scratch<T>& s) const {
    if (!bin.is_own()) return;
    for (int group = 0, c = 0; group < p_.groups; ++group, c += width_) {
      const T scale = s.Find(bin, group) * static_cast<T>(bin.Mask(group));
      if (scale != scale) {
        std::fill_n(s.sums + c, width_, scale);
        continue;
      }
      Sum(s.rows.values(), s.columns.values(), plane + c, scale, s.sums + c, s.totals);
    }
    routines_.conversions.write(s.sums, p_.channels, p_.y.dtype, p_.y.At(starts.y + number * p_.channels));
  }

  void ReadCotangent(const Starts& starts, int64_t number, Scratch<T>& s) const {
    const Operand& from = p_.cotangent;
    routines_.conversions.read(from.dtype, from.At(starts.cotangent + number * p_.channels), p_.channels, s.cotangent);
  }

  void Differentiate(const Starts& starts, int64_t number, const Bin& bin, int64_t plane, Scratch<T>& s) const {
    if (bin.is_own()) ReadCotangent(starts, number, s);
    T* const doffset = p_.doffset ? static_cast<T*>(p_.doffset.At(starts.doffset)) : nullptr;
    T* const dmask = p_.dmask ? static_cast<T*>(p_.dmask.At(starts.dmask)) : nullptr;
    for (int group = 0, c = 0; group < p_.groups; ++group, c += width_) {
      const T scale = s.Find(bin, group, doffset != nullptr), mask = static_cast<T>(bin.Mask(group));
      const auto gradient = [&](AxisPixels<T> rows, AxisPixels<T> columns) {
        if (!bin.is_own()) return T{0};
        if (scale != scale) return scale;
        Sum(rows, columns, plane + c, scale, s.sums, s.totals);
        return loops_.dot(s.sums, s.cotangent + c, width_);
      };
      const int64_t sample = number * p_.groups + group;
      if (dmask) dmask[sample] = gradient(s.rows.values(), s.columns.values());
      if (doffset) {
        doffset[2 * sample] = mask * gradient(s.rows.slopes(), s.columns.values());
        doffset[2 * sample + 1] = mask * gradient(s.rows.values(), s.columns.slopes());
      }
    }
  }

  // A task owns a band of rows and takes the bins in one order, so no sum depends on how the rows are shared out.
  void SpreadBins(Team& team) {
    long_dx_.Begin(p_.dx.data, team);
    const int64_t rows = int64_t{p_.planes} * p_.shape[0];
    const int64_t bands = std::min(rows, CeilDiv<int64_t>(team.size() == 1 ? 1 : 2 * team.size(), p_.dx.examples));
    team.Run(p_.dx.examples * bands, [&](int64_t task, int worker) {
      const int64_t first_image = task / bands * p_.images_per_example, start = p_.dx.Start(first_image);
      const int64_t begin = rows * (task % bands) / bands, end = rows * (task % bands + 1) / bands;
      std::fill_n(static_cast<T*>(p_.dx.At(start + begin * row_stride_)), (end - begin) * row_stride_, T{0});
      for (int64_t image = first_image; image < first_image + p_.images_per_example; ++image) {
        const Starts starts(p_, image);
        for (int64_t sweep = 0; sweep < sweeps_; ++sweep) {
          for (int64_t number = sweep; number < p_.bins; number += sweeps_) {
            const Bin bin(p_, starts, number);
            const int64_t top = int64_t{bin.plane()} * p_.shape[0];
            if (!bin.is_own() || top >= end || top + p_.shape[0] <= begin) continue;
            SpreadBin(starts, number, bin, start + top * row_stride_, begin - top, end - top, scratch_[worker]);
          }
        }
      }
    });
    long_dx_.End(p_.dx.size(), team);
  }

  // Adds a bin's cotangent to the rows [begin, end) of the bin's plane.
  void SpreadBin(const Starts& starts, int64_t number, const Bin& bin, int64_t plane, int64_t begin, int64_t end,
                 Scratch<T>& s) const {
    const bool whole_plane = begin <= 0 && end >= p_.shape[0];
    bool read = false;
    for (int group = 0, c = 0; group < p_.groups; ++group, c += width_) {
      if (!whole_plane && bin.Along(0, group).Misses(begin - 2, end + 1)) continue;
      const T mean = s.Find(bin, group), scale = mean * static_cast<T>(bin.Mask(group));
      if (mean != mean) continue;
      if (!read) ReadCotangent(starts, number, s), read = true;
      const AxisPixels<T> rows = s.rows.values();
      const int* const first = std::lower_bound(rows.index, rows.index + rows.count, begin);
      const int count = static_cast<int>(std::lower_bound(first, rows.index + rows.count, end) - first);
      const Region<T> region = RegionOf({first, rows.weight + (first - rows.index), count}, s.columns.values());
      if (long_dx_) {
        SpreadInDouble(region, s.cotangent + c, scale, plane + c, s.sums);
      } else {
        loops_.spread(region, s.cotangent + c, scale, static_cast<T*>(p_.dx.At(plane + c)));
      }
    }
  }

  void SpreadInDouble(const Region<T>& region, const T* cotangent, T scale, int64_t start, T* terms) const {
    ForEachPixel(region, [&](Index pixel, T weight) {
      for (int c = 0; c < width_; ++c) terms[c] = scale * weight * cotangent[c];
      long_dx_.Add(start + pixel, terms, width_);
    });
  }

  const Pooling& p_;
  const Routines<T> routines_;
  const PoolLoops<T>& loops_;
  const int width_;
  const Index row_stride_;
  LongSum<T> long_dx_;
  CrowdedBins<T> crowded_;
  std::vector<Scratch<T>> scratch_;
  // The bins are taken in this many sweeps. In position-sensitive pooling, bin (i, j) of every box reads the same
  // plane. A sweep then takes that one bin of all the boxes, which keeps the plane in the cache.
  int64_t sweeps_ = 1;
};

Results Takes(const Pooling& p, const InstructionSet&) { return p.channels_first ? 0 : p.results(); }

}  // namespace
}  // namespace pool

extern constexpr Algorithm<Pooling> kPoolByBins =
    AlgorithmOf<pool::ByBins<float>, pool::ByBins<double>, Pooling>::Named("pool", pool::Takes);

}  // namespace jax_deform::cpu
