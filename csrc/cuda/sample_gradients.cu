// The gradients of each sample's offset and mask. A team's parts are summed in a fixed order, with no atomics.
#include "cuda/dispatch.h"
#include "cuda/tiling.h"

namespace jax_deform::cuda {
namespace {

template <class L, int kRank>
struct SampleGradientsKernel {
  using Real = typename L::Real;
  static constexpr int kCorners = 1 << kRank;

  struct Shared {
    Probe<Real, kRank> probes[kThreads];
    Real parts[kRank + 1][(Tiling::kSamplesPerTeam + 1) * kThreads];  // the slopes, then the value
  };

  Gather gather;
  Tiling tiling;

  // The spare element after each team spreads the samples over the banks.
  JD_DEVICE int PartOf(int sample, int member) const { return sample * (tiling.teams.size() + 1) + member; }

  JD_DEVICE void ComputePart(Shared& shared, int sample, int member) const {
    const auto* const cotangents = static_cast<const typename L::Element*>(gather.columns.data);
    const auto probe = shared.probes[sample];
    const int width = gather.group_width(), step = tiling.teams.size() * L::kCount;
    Real dots[kCorners] = {};
    for (int channel = member * L::kCount; channel < width; channel += step) {
      typename L::Raw corners[kCorners];
      JD_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) {
        corners[corner] = probe.template LoadCorner<L>(gather, corner, channel, probe.pixels[corner] != kOutside);
      }
      const L cotangent = L::Load(cotangents + probe.InColumns(gather, channel));
      JD_UNROLL
      for (int corner = 0; corner < kCorners; ++corner) dots[corner] += cotangent.Dot(L::From(corners[corner]));
    }
    Real part[kRank + 1];
    SampleGradients<kRank>(dots, probe.fraction, part, part[kRank]);
    JD_UNROLL
    for (int i = 0; i <= kRank; ++i) shared.parts[i][PartOf(sample, member)] = part[i];
  }

  JD_DEVICE Real SumOfParts(const Real* parts, int sample) const {
    Real sum = 0;
    for (int member = 0; member < tiling.teams.size(); ++member) sum += parts[PartOf(sample, member)];
    return sum;
  }

  JD_DEVICE void operator()(int64_t block, Shared& shared) const {
    tiling.LocateTile(gather, block, shared.probes);
    tiling.VisitTile(block, [&](int sample, int member) { ComputePart(shared, sample, member); });
    Phase([&](int thread) {
      if (thread >= tiling.SamplesIn(block)) return;
      const Sample sample = SampleAt(gather, block * tiling.tile + thread);
      if (gather.dmask) {
        Write(gather.dmask, ElementOf<kRank>(gather, gather.dmask, sample, 1), SumOfParts(shared.parts[kRank], thread));
      }
      if (!gather.doffset) return;
      const int64_t element = ElementOf<kRank>(gather, gather.doffset, sample, kRank);
      for (int axis = 0; axis < kRank; ++axis) {
        Write(gather.doffset, element + axis, shared.probes[thread].mask * SumOfParts(shared.parts[axis], thread));
      }
    });
  }
};

}  // namespace

void WriteOffsetAndMaskGradients(Stream stream, const Gather& gather) {
  WithLane(gather, [&](auto lane) {
    WithRank(gather, [&](auto rank) {
      const Tiling tiling(gather, decltype(lane)::kCount);
      Launch(stream, tiling.blocks(), SampleGradientsKernel<decltype(lane), decltype(rank)::value>{gather, tiling});
    });
  });
}

}  // namespace jax_deform::cuda
