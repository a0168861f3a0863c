// The image's gradient by atomic additions, whose order differs from run to run.
#include "cuda/dispatch.h"
#include "cuda/tiling.h"

namespace jax_deform::cuda {
namespace {

// A thread takes one channel, not a wide lane, so that each atomic instruction of a warp hits adjacent addresses.
template <class T, int kRank>
struct ScatterKernel {
  using Real = RealOf<T>;
  using Shared = Probe<Real, kRank>[kThreads];

  Gather gather;
  Tiling tiling;

  JD_DEVICE void operator()(int64_t block, Shared& probes) const {
    const auto* const cotangents = static_cast<const T*>(gather.columns.data);
    auto* const dx = static_cast<Real*>(gather.dx.data);
    const int width = gather.group_width();
    tiling.LocateTile(gather, block, probes);
    tiling.VisitTile(block, [&](int sample, int member) {
      const auto probe = probes[sample];
      for (int channel = member; channel < width; channel += tiling.teams.size()) {
        const Real cotangent = probe.mask * Widen(cotangents[probe.InColumns(gather, channel)]);
        JD_UNROLL
        for (int corner = 0; corner < 1 << kRank; ++corner) {
          if (!probe.Counts(corner)) continue;
          AtomicAdd(dx + probe.InImage(gather, corner, channel), CornerWeight(probe.fraction, corner) * cotangent);
        }
      }
    });
  }
};

}  // namespace

void ScatterWithAtomics(Stream stream, const Gather& gather) {
  Zero(stream, gather.dx.data, gather.dx.size() * SizeOf(gather.dx.dtype));
  const Tiling tiling(gather, 1);
  WithDtype(gather.columns.dtype, [&](auto element) {
    WithRank(gather, [&](auto rank) {
      Launch(stream, tiling.blocks(), ScatterKernel<decltype(element), decltype(rank)::value>{gather, tiling});
    });
  });
}

}  // namespace jax_deform::cuda
