// The general forward pass: every sample as a column, or each window's sum over its taps.
#include "cuda/dispatch.h"
#include "cuda/passes.h"
#include "cuda/teams.h"

namespace jax_deform::cuda {
namespace {

constexpr int kBlockSize = 128;

// 8 blocks leave a thread 64 registers, which hold a sample's four corners in flight. Sums and volumes need more.
template <class L, int kRank, bool kSummed>
constexpr int kBlocksPerProcessor = kRank == 3 || sizeof(typename L::Real) == 8 ? 4
                                    : kSummed                                   ? 6
                                                                                : 8;

// A float32 total drifts, and stops growing at 2^24 equal terms, so the taps are summed in runs.
constexpr int kTapsPerRun = 2 * kWarpSize;

// What the total loses to rounding starts the next run.
template <class L>
JD_DEVICE void EndRun(L& run, L& total) {
  JD_UNROLL
  for (int i = 0; i < L::kCount; ++i) {
    const auto sum = total.values[i] + run.values[i], lost = run.values[i] - (sum - total.values[i]);
    total.values[i] = sum;
    run.values[i] = lost - lost == 0 ? lost : 0;  // An inf must not become NaN.
  }
}

template <class L, int kRank, bool kSummed>
__global__ void __launch_bounds__(kBlockSize, kBlocksPerProcessor<L, kRank, kSummed>)
    GatherSamples(const __grid_constant__ Windows windows, const __grid_constant__ ImageLayout image,
                  const __grid_constant__ ColumnsLayout layout, const Teams teams, const typename L::Element* x,
                  typename L::Element* columns) {
  using TapProbe = Probe<typename L::Real, kRank>;
  if (teams.warp_is_spare()) return;
  TapProbe* const probes = Shared<TapProbe[kBlockSize]>();
  const TapProbe* const located = probes + teams.LeaderOf(threadIdx.x);
  const Window<kRank> window = teams.OwnWindow<kRank>(windows);
  x += image.Start(window.image);
  columns += layout.Start(window.image, window.pixel);

  for (uint32_t turn = 0; turn < image.group_width; turn += teams.size() * L::kCount) {
    const uint32_t in_group = turn + teams.member() * L::kCount, channel = window.group * image.group_width + in_group;
    const bool busy = in_group < image.group_width && !teams.is_spare();
    auto* column = columns + layout.Channel(channel);
    L run{}, total{};
    for (int first_tap = 0; first_tap < windows.geometry.taps; first_tap += teams.size()) {
      if (kSummed && first_tap > 0 && first_tap % kTapsPerRun == 0) EndRun(run, total);
      JD_NO_UNROLL
      for (int part = 0; part < (kSummed ? windows.part_count : 1); ++part) {
        const int count = teams.LocateRound(windows, window, first_tap, part, probes);
        if (!busy) continue;
        JD_NO_UNROLL
        for (int i = 0; i < count; ++i) {
          const TapProbe probe = located[i];
          if (!kSummed) run = L{};
          probe.AddValue(image, x + channel, run);
          if (!kSummed) run.Store(column), column += layout.tap_stride;
        }
      }
    }
    if (kSummed && busy) total.Add(1, run), total.Store(column);
  }
}

void Queue(Stream stream, const Gather& gather, Workspace) {
  WithLaneAndRank(gather, [&](auto lane, auto rank) {
    using L = decltype(lane);
    using T = typename L::Element;
    constexpr int kRank = decltype(rank)::value;
    const auto kernel = gather.columns.taps == 1 ? GatherSamples<L, kRank, true> : GatherSamples<L, kRank, false>;
    for (const Portion& portion : Portions(gather)) {
      const Teams teams(portion, gather.group_width() / L::kCount);
      Launch(kernel, teams.threads(), kBlockSize, stream, Windows(gather), ImageLayout(gather), ColumnsLayout(gather),
             teams, static_cast<const T*>(gather.x.data), static_cast<T*>(gather.columns.data));
    }
  });
}

}  // namespace

Pass GeneralForward(const Gather& gather) { return {"general", Queue, static_cast<int64_t>(Portions(gather).size())}; }

}  // namespace jax_deform::cuda
