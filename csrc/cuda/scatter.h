// Adds a sample's cotangent to its corners in dx, with atomics, whose order differs from run to run.
#pragma once

#include "cuda/teams.h"

namespace jax_deform::cuda {

constexpr uint64_t kNoLane = ~uint64_t{0};

// What a thread has to add. `lane` is the element of dx at which its channels start in its image's first pixel, or
// kNoLane if it has nothing.
template <class L>
struct Offer {
  uint64_t lane;
  L cotangent;
};

// `kChannels` adjacent channels of the offer of the thread `owner`, which start `channel` into its lane.
template <class Real, int kChannels>
struct Piece {
  int owner, channel;
  uint64_t lane;
  Lane<Real, kChannels> cotangent;
};

template <class L, int kBlockSize>
struct OfferedLanes {
  alignas(16) L cotangents[kBlockSize];
  uint64_t lanes[kBlockSize];
};

// Memory serves atomics by the sector of 32 bytes. If each thread added its own lane piece by piece, every instruction
// would touch a part of each of many sectors. So the warp deals its lanes out again, and adjacent threads call `add`
// with adjacent pieces. The whole warp calls this.
template <int kBlockSize, int kChannels, class L, class Add>
JD_DEVICE void DealOut(const Offer<L>& offer, const Add& add) {
  using Dealt = Piece<typename L::Real, kChannels>;
  using Values = decltype(Dealt::cotangent);
  constexpr int kPieces = L::kCount / kChannels;
  if constexpr (kPieces == 1) {
    Dealt own{static_cast<int>(threadIdx.x), 0, offer.lane, {}};
    JD_UNROLL
    for (int i = 0; i < kChannels; ++i) own.cotangent.values[i] = offer.cotangent.values[i];
    if (offer.lane != kNoLane) add(own);
  } else {
    auto& offered = Shared<OfferedLanes<L, kBlockSize>>();
    __syncwarp();
    offered.cotangents[threadIdx.x] = offer.cotangent;
    offered.lanes[threadIdx.x] = offer.lane;
    __syncwarp();
    const int first = threadIdx.x / kWarpSize * kWarpSize, channel = threadIdx.x % kPieces * kChannels;
    JD_NO_UNROLL
    for (int owner = first + threadIdx.x % kWarpSize / kPieces; owner < first + kWarpSize;
         owner += kWarpSize / kPieces) {
      const uint64_t lane = offered.lanes[owner];
      if (lane != kNoLane) add(Dealt{owner, channel, lane, Values::Load(offered.cotangents[owner].values + channel)});
    }
  }
}

template <class Real>
JD_DEVICE void AddAtomically(Real* total, Real weight, const Lane<Real, 1>& lane) {
  atomicAdd(total, weight * lane.values[0]);
}

JD_DEVICE void AddAtomically(float* totals, float weight, const Lane<float, 4>& lane) {
  const float* const values = lane.values;
  AddVector(totals, {weight * values[0], weight * values[1], weight * values[2], weight * values[3]});
}

// The whole warp calls this. A team's probe lies in `probes` at its leader's index.
template <int kBlockSize, class L, int kRank>
JD_DEVICE void Scatter(const Teams& teams, const Probe<typename L::Real, kRank>* probes, const ImageLayout& image,
                       typename L::Real* dx, const Offer<L>& offer) {
  const auto add = [&](const auto& piece) {
    const auto probe = probes[teams.LeaderOf(piece.owner)];
    JD_UNROLL
    for (int corner = 0; corner < 1 << kRank; ++corner) {
      if (!probe.TakesShare(corner)) continue;
      auto* const totals = image.AtPixel(dx + piece.lane + piece.channel, probe.pixels[corner]);
      AddAtomically(totals, probe.weights[corner], piece.cotangent);
    }
  };
  if constexpr (L::kCount > 1) {
    if (HasVectorAtomics()) return DealOut<kBlockSize, 4>(offer, add);
  }
  DealOut<kBlockSize, 1>(offer, add);
}

}  // namespace jax_deform::cuda
