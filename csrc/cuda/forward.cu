// The forward pass: every sample as a column, or each output pixel's sum over its taps.
#include "cuda/dispatch.h"
#include "cuda/tiling.h"

namespace jax_deform::cuda {
namespace {

// Corners that are not read still multiply their weight, which is how a non-finite offset becomes NaN.
template <class L, int kRank>
JD_DEVICE L Interpolate(const Gather& gather, const Probe<typename L::Real, kRank>& probe, int channel) {
  typename L::Raw corners[1 << kRank];
  JD_UNROLL
  for (int corner = 0; corner < 1 << kRank; ++corner) {
    corners[corner] = probe.template LoadCorner<L>(gather, corner, channel, probe.Counts(corner));
  }
  L value{};
  JD_UNROLL
  for (int corner = 0; corner < 1 << kRank; ++corner) {
    value.Add(CornerWeight(probe.fraction, corner), L::From(corners[corner]));
  }
  return value;
}

template <class L, int kRank>
struct ColumnsKernel {
  using Shared = Probe<typename L::Real, kRank>[kThreads];

  Gather gather;
  Tiling tiling;

  JD_DEVICE void operator()(int64_t block, Shared& probes) const {
    auto* const columns = static_cast<typename L::Element*>(gather.columns.data);
    const int width = gather.group_width(), step = tiling.teams.size() * L::kCount;
    tiling.LocateTile(gather, block, probes);
    tiling.VisitTile(block, [&](int sample, int member) {
      const auto probe = probes[sample];
      for (int channel = member * L::kCount; channel < width; channel += step) {
        Interpolate<L>(gather, probe, channel).Times(probe.mask).Store(columns + probe.InColumns(gather, channel));
      }
    });
  }
};

// A team takes one group of one output pixel. Its members each locate a tap, and then all of them read those taps.
template <class L, int kRank>
struct SumsKernel {
  using TapProbe = Probe<typename L::Real, kRank>;
  using Shared = TapProbe[kThreads];

  Gather gather;
  Teams teams;
  int64_t sums;

  JD_DEVICE void operator()(int64_t block, Shared& probes) const {
    const int width = gather.group_width(), taps = gather.geometry.taps;
    const auto sum_of = [&](int thread) { return block * teams.count() + teams.TeamOf(thread); };
    PerThread<L> totals;
    for (int first_channel = 0; first_channel < width; first_channel += teams.size() * L::kCount) {
      for (int first_tap = 0; first_tap < taps; first_tap += teams.size()) {
        const int count = taps - first_tap < teams.size() ? taps - first_tap : teams.size();
        Phase([&](int thread) {
          if (sum_of(thread) >= sums || teams.MemberOf(thread) >= count) return;
          Sample sample = SampleAt(gather, sum_of(thread), 1);
          sample.tap = first_tap + teams.MemberOf(thread);
          probes[thread] = TapProbe::Of(gather, sample);
        });
        Phase([&](int thread) {
          const int channel = first_channel + teams.MemberOf(thread) * L::kCount;
          if (sum_of(thread) >= sums || channel >= width) return;
          const TapProbe* const located = probes + (thread - teams.MemberOf(thread));
          L& total = totals[thread];
          if (first_tap == 0) total = L{};
          for (int i = 0; i < count; ++i) total.Add(located[i].mask, Interpolate<L>(gather, located[i], channel));
          if (first_tap + count < taps) return;
          total.Store(static_cast<typename L::Element*>(gather.columns.data) + located->InColumns(gather, channel));
        });
      }
    }
  }
};

}  // namespace

void WriteSamples(Stream stream, const Gather& gather) {
  WithLane(gather, [&](auto lane) {
    WithRank(gather, [&](auto rank) {
      using L = decltype(lane);
      constexpr int kRank = decltype(rank)::value;
      const Tiling tiling(gather, L::kCount);
      if (gather.columns.taps == gather.geometry.taps) {
        Launch(stream, tiling.blocks(), ColumnsKernel<L, kRank>{gather, tiling});
      } else {
        const int64_t sums = gather.samples() / gather.geometry.taps;
        Launch(stream, CeilDiv<int64_t>(sums, tiling.teams.count()), SumsKernel<L, kRank>{gather, tiling.teams, sums});
      }
    });
  });
}

}  // namespace jax_deform::cuda
