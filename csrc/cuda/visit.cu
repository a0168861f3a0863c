#include "cuda/dispatch.h"
#include "cuda/scatter.h"
#include "cuda/tap_gradients.h"
#include "cuda/visit.h"

namespace jax_deform::cuda {
namespace {

constexpr int kBlockSize = 128;

// 5 blocks leave a thread 96 registers.
template <class L, int kRank>
constexpr int kBlocksPerProcessor = kRank == 3 ? 3 : 5;

// What is not wanted is null or absent. So is x, if only `dx` is wanted.
template <class L>
struct VisitArrays {
  const typename L::Element *x, *cotangent;
  typename L::Element* columns;
  typename L::Real* dx;
  NumberArray doffset, dmask;
  bool needs_dots;  // for `doffset` or `dmask`
};

// Sets the dot products of the cotangent with each corner, and if `kColumn`, returns the sample's value. One loop does
// both, so that only one corner at a time is widened to float32.
template <bool kColumn, class L, int kRank>
JD_DEVICE L UseCorners(const Probe<typename L::Real, kRank>& probe, const Corners<L, kRank>& corners,
                       const L& cotangent, typename L::Real* dots) {
  L column{};
  JD_UNROLL
  for (int i = 0; i < 1 << kRank; ++i) {
    const L corner = L::From(corners.raw[i]);
    dots[i] = cotangent.Dot(corner);
    if (kColumn && probe.Weighs(i)) column.Add(probe.weights[i], corner);
  }
  return column;
}

// The member that located a tap keeps its gradients, so that a team writes adjacent elements.
template <class L, int kRank>
__global__ void __launch_bounds__(kBlockSize, kBlocksPerProcessor<L, kRank>)
    VisitSamples(const __grid_constant__ Windows windows, const __grid_constant__ ImageLayout image,
                 const __grid_constant__ ColumnsLayout layout, const Teams teams, const VisitArrays<L> arrays,
                 const Crowds crowds) {
  using Real = typename L::Real;
  using TapProbe = Probe<Real, kRank>;
  if (teams.warp_is_spare()) return;
  TapProbe* const probes = Shared<TapProbe[kBlockSize]>();
  const Window<kRank> window = teams.OwnWindow<kRank>(windows);
  const uint64_t group_start = image.GroupStart(window.image, window.group);
  const uint64_t columns_start = layout.Start(window.image, window.pixel);
  const int taps = windows.geometry.taps;
  const bool has_crowds = std::is_same_v<Real, float> && crowds.Any();

  // Visits the `count` taps that the team has located, and adds the dot products of this member's own to `own`.
  const auto visit = [&](int first_tap, int count, Dots<Real, kRank>& own) {
    for (uint32_t turn = 0; turn < image.group_width; turn += teams.size() * L::kCount) {
      const uint32_t in_group = turn + teams.member() * L::kCount;
      const uint32_t channel = window.group * image.group_width + in_group;
      const bool busy = in_group < image.group_width && !teams.is_spare();
      uint64_t element = columns_start + layout.Channel(channel) + first_tap * layout.tap_stride;
      JD_NO_UNROLL
      for (int i = 0; i < count; ++i, element += layout.tap_stride) {
        typename L::Raw loaded{};
        Dots<Real, kRank> dots = {};
        // Not a read-only load: this thread may write the column to the same place.
        if (busy) loaded = L::Raw::Load(arrays.cotangent + element);
        if (busy && arrays.x) {
          const TapProbe probe = probes[teams.LeaderOf(threadIdx.x) + i];
          const Corners<L, kRank> corners = probe.template Load<L>(image, arrays.x + group_start + in_group);
          if (arrays.columns) {
            UseCorners<true>(probe, corners, L::From(loaded), dots).Store(arrays.columns + element);
          } else {
            UseCorners<false>(probe, corners, L::From(loaded), dots);
          }
        }
        if (arrays.dx) {
          const Offer<L> offer{busy ? group_start + in_group : kNoLane, L::From(loaded)};
          Scatter<kBlockSize>(teams, probes + i, image, arrays.dx, offer);
          if (has_crowds) ScatterToCrowds<kBlockSize>(teams, probes + i, image, crowds, turn, offer);
        }
        if (!arrays.needs_dots) continue;
        teams.Sum(dots);
        JD_UNROLL
        for (int j = 0; j < 1 << kRank; ++j) own[j] += teams.member() == i ? dots[j] : 0;
      }
    }
  };

  for (int first_tap = 0; first_tap < taps; first_tap += teams.size()) {
    const bool writes = arrays.needs_dots && first_tap + teams.member() < taps && !teams.is_spare();
    TapGradients<Real, kRank> gradients{};
    JD_NO_UNROLL
    for (int part = 0; part < windows.part_count; ++part) {
      Dots<Real, kRank> own = {};
      const int count = teams.LocateRound(windows, window, first_tap, part, probes);
      if (has_crowds) MarkCrowds(teams, count, image, crowds, group_start, probes);
      visit(first_tap, count, own);
      if (writes) gradients.Add(windows, part, probes[threadIdx.x].fraction, own);
    }
    if (!writes) continue;
    const int64_t sample = teams.window_number() * taps + first_tap + teams.member();
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      arrays.doffset.Write(sample * kRank + axis, probes[threadIdx.x].mask * gradients.slopes[axis]);
    }
    arrays.dmask.Write(sample, gradients.value);
  }
}

bool NeedsDots(const Gather& gather) { return gather.doffset || gather.dmask; }
bool ReadsImage(const Gather& gather) { return NeedsDots(gather) || gather.columns_out; }

std::vector<Portion> VisitedPortions(const Gather& gather, bool scatter) {
  return scatter || ReadsImage(gather) ? Portions(gather) : std::vector<Portion>{};
}

}  // namespace

void QueueVisit(Stream stream, const Gather& gather, bool scatter, const Crowds& crowds) {
  WithLaneAndRank(gather, [&](auto lane, auto rank) {
    using L = decltype(lane);
    using T = typename L::Element;
    const auto numbers = [](const Operand& gradient) { return NumberArray{gradient.data, gradient.dtype}; };
    const VisitArrays<L> arrays{ReadsImage(gather) ? static_cast<const T*>(gather.x.data) : nullptr,
                                static_cast<const T*>(gather.columns.data),
                                gather.columns_out ? static_cast<T*>(gather.columns_out.data) : nullptr,
                                scatter ? static_cast<typename L::Real*>(gather.dx.data) : nullptr,
                                numbers(gather.doffset),
                                numbers(gather.dmask),
                                NeedsDots(gather)};
    for (const Portion& portion : VisitedPortions(gather, scatter)) {
      const Teams teams(portion, gather.group_width() / L::kCount);
      Launch(VisitSamples<L, decltype(rank)::value>, teams.threads(), kBlockSize, stream, Windows(gather),
             ImageLayout(gather), ColumnsLayout(gather), teams, arrays, crowds);
    }
  });
}

int64_t VisitLaunches(const Gather& gather, bool scatter) { return VisitedPortions(gather, scatter).size(); }

}  // namespace jax_deform::cuda
