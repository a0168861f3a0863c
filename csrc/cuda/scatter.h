// Adds a sample's cotangent to its corners in dx, with atomics, whose order differs from run to run.
#pragma once

#include "cuda/crowds.h"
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
      if (!probe.TakesShare(corner) || probe.IsCrowded(corner)) continue;
      auto* const totals = image.AtPixel(dx + piece.lane + piece.channel, probe.pixels[corner]);
      AddAtomically(totals, probe.weights[corner], piece.cotangent);
    }
  };
  if constexpr (L::kCount > 1) {
    if (HasVectorAtomics()) return DealOut<kBlockSize, 4>(offer, add);
  }
  DealOut<kBlockSize, 1>(offer, add);
}

// Marks the crowded corners of the `count` probes that the team has just located. The whole warp calls this.
template <class Real, int kRank>
JD_DEVICE void MarkCrowds(const Teams& teams, int count, const ImageLayout& image, const Crowds& crowds,
                          uint64_t group_start, Probe<Real, kRank>* probes) {
  if (teams.Locates(count)) {
    Probe<Real, kRank>& probe = probes[threadIdx.x];
    JD_NO_UNROLL
    for (int corner = 0; corner < 1 << kRank; ++corner) {
      if (probe.TakesShare(corner) && crowds.SumsOf(image, group_start, probe.pixels[corner]))
        probe.crowded |= 1 << corner;
    }
  }
  __syncwarp();
}

// Adds the shares that `Scatter` leaves out. `turn` is the channel in its group at which a team's first lane starts.
// The whole warp calls this.
template <int kBlockSize, class L, int kRank>
JD_DEVICE void ScatterToCrowds(const Teams& teams, const Probe<typename L::Real, kRank>* probes,
                               const ImageLayout& image, const Crowds& crowds, uint32_t turn, const Offer<L>& offer) {
  DealOut<kBlockSize, 1>(offer, [&](const auto& piece) {
    const int leader = teams.LeaderOf(piece.owner);
    const uint32_t in_group = turn + (piece.owner - leader) * L::kCount;
    const auto& probe = probes[leader];
    JD_NO_UNROLL
    for (int corner = 0; probe.crowded >> corner != 0; ++corner) {
      if (!probe.IsCrowded(corner)) continue;
      double* const sums = crowds.SumsOf(image, piece.lane - in_group, probe.pixels[corner]);
      atomicAdd(sums + in_group + piece.channel, double{probe.weights[corner] * piece.cotangent.values[0]});
    }
  });
}

}  // namespace jax_deform::cuda
