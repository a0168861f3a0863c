// How threads share the work of the passes that go window by window. A team of adjacent threads, at most a warp, takes
// one window. In each round every member locates one tap, and then all of them visit those taps, a lane each.
#pragma once

#include "cuda/launch.h"
#include "cuda/probe.h"

namespace jax_deform::cuda {

class Teams {
 public:
  // A group of more lanes than a warp has takes several turns.
  Teams(const Portion& portion, int lanes) : portion_(portion) {
    while (size() < kWarpSize && size() < lanes) ++shift_;
  }

  int64_t threads() const { return int64_t{portion_.windows} << shift_; }
  JD_HOST_DEVICE int size() const { return 1 << shift_; }

  JD_DEVICE int member() const { return threadIdx.x & (size() - 1); }
  JD_DEVICE int LeaderOf(int thread) const { return thread & -size(); }

  // The last block has teams without a window. They must touch no array, but stay with their warp if it has any work.
  JD_DEVICE bool is_spare() const { return index() >= portion_.windows; }
  JD_DEVICE bool warp_is_spare() const { return index() - (threadIdx.x % kWarpSize >> shift_) >= portion_.windows; }
  JD_DEVICE int64_t window_number() const { return portion_.first_window + index(); }

  template <int kRank>
  JD_DEVICE Window<kRank> OwnWindow(const Windows& windows) const {
    return windows.At<kRank>(portion_, is_spare() ? 0 : index());
  }

  // Whether this thread has a probe of its own, in a round of `count` taps.
  JD_DEVICE bool Locates(int count) const { return member() < count && !is_spare(); }

  // Fills the team's part of `probes`, which has one for each thread of the block. Returns how many taps it located.
  template <class Real, int kRank>
  JD_DEVICE int LocateRound(const Windows& windows, const Window<kRank>& window, int first_tap, int part,
                            Probe<Real, kRank>* probes) const {
    const int count = min(windows.geometry.taps - first_tap, size());
    __syncwarp();
    if (Locates(count)) probes[threadIdx.x] = Probe<Real, kRank>::Of(windows, window, first_tap + member(), part);
    __syncwarp();
    return count;
  }

  // Every member gets the same bits, on every run.
  template <class Real, int kCount>
  JD_DEVICE void Sum(Real (&values)[kCount]) const {
    JD_NO_UNROLL
    for (int distance = size() / 2; distance > 0; distance /= 2) {
      JD_UNROLL
      for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(kWholeWarp, values[i], distance);
    }
  }

 private:
  JD_DEVICE uint32_t index() const { return blockIdx.x * (blockDim.x >> shift_) + (threadIdx.x >> shift_); }

  Portion portion_;
  int shift_ = 0;
};

}  // namespace jax_deform::cuda
