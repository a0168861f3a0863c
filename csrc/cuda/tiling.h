// How a block's threads share out its samples: a team of adjacent threads takes one sample's channels.
#pragma once

#include <algorithm>

#include "cuda/probe.h"

namespace jax_deform::cuda {

struct Teams {
  static constexpr int kMaxShift = 5;  // A warp. Wider groups of channels take several turns.

  int shift = 0;

  explicit Teams(int lanes) {
    while (shift < kMaxShift && (1 << shift) < lanes) ++shift;
  }

  JD_HOST_DEVICE int size() const { return 1 << shift; }
  JD_HOST_DEVICE int count() const { return kThreads >> shift; }
  JD_HOST_DEVICE int TeamOf(int thread) const { return thread >> shift; }
  JD_HOST_DEVICE int MemberOf(int thread) const { return thread & (size() - 1); }
};

// Each block takes a tile of consecutive samples.
struct Tiling {
  // More would leave small layers with too few blocks to fill a card; fewer, too few threads busy locating samples.
  static constexpr int kSamplesPerTeam = 4;

  Teams teams;
  int tile;
  int64_t samples;

  Tiling(const Gather& gather, int lane_channels)
      : teams(gather.group_width() / lane_channels),
        tile(std::min(teams.count() * kSamplesPerTeam, kThreads)),
        samples(gather.samples()) {}

  int64_t blocks() const { return CeilDiv<int64_t>(samples, tile); }

  JD_DEVICE int SamplesIn(int64_t block) const {
    const int64_t left = samples - block * tile;
    return left < tile ? static_cast<int>(left) : tile;
  }

  // A phase that fills `probes`.
  template <class Probe>
  JD_DEVICE void LocateTile(const Gather& gather, int64_t block, Probe* probes) const {
    Phase([&](int thread) {
      if (thread < SamplesIn(block)) probes[thread] = Probe::Of(gather, SampleAt(gather, block * tile + thread));
    });
  }

  // A phase that calls `body(sample, member)` for each sample of the tile and each member of its team.
  template <class Body>
  JD_DEVICE void VisitTile(int64_t block, const Body& body) const {
    const int count = SamplesIn(block);
    Phase([&](int thread) {
      for (int sample = teams.TeamOf(thread); sample < count; sample += teams.count()) {
        body(sample, teams.MemberOf(thread));
      }
    });
  }
};

}  // namespace jax_deform::cuda
