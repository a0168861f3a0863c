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

void StartImageGradient(Stream stream, const Gather& gather, const Buffer& so_far) {
  const int64_t bytes = gather.dx.size() * SizeOf(gather.dx.dtype);
  if (!so_far) return Zero(stream, gather.dx.data, bytes);
  // The two are one buffer, except after XLA's partitioner, which drops the alias.
  if (so_far.data != gather.dx.data) Copy(stream, gather.dx.data, so_far.data, bytes);
}

void ScatterWithAtomics(Stream stream, const Gather& gather) {
  const Tiling tiling(gather, 1);
  WithDtype(gather.columns.dtype, [&](auto element) {
    WithRank(gather, [&](auto rank) {
      Launch(stream, tiling.blocks(), ScatterKernel<decltype(element), decltype(rank)::value>{gather, tiling});
    });
  });
}

}  // namespace jax_deform::cuda
