#include <cmath>

#include "cuda/arena.h"
#include "cuda/crowds.h"
#include "cuda/dispatch.h"
#include "cuda/launch.h"
#include "cuda/probe.h"

namespace jax_deform::cuda {
namespace {

constexpr int kBlockSize = 128;

// Here each part of a sample counts as a sample, so that a sample gives a pixel at most one term.
int64_t SamplesPerWindow(const Gather& gather) { return int64_t{gather.geometry.taps} << gather.part_bits(); }

bool SumsInFloat32(const Gather& gather) { return gather.dx.dtype == Dtype::kFloat32; }

constexpr int64_t kSafeTerms = 1 << 14;  // So many lose less than 0.1%, however they round.

bool MayHaveCrowds(const Gather& gather) {
  if (!SumsInFloat32(gather) || gather.samples() == 0) return false;
  const int64_t windows = gather.windows() / gather.groups / gather.dx.examples;
  return windows * SamplesPerWindow(gather) > kSafeTerms / gather.options.slabs;
}

// One sample in every `stride` is polled, and votes for each pixel to which it gives a term. `quorum` votes make a
// crowd. `kSafeTerms` terms then expect 64 votes, and miss the quorum with a chance below 1e-8, while the thousand or
// so at the coarsest level of an attention layer do not reach it. The errors of an image's slabs add up, so each slab
// looks for crowds that are smaller in proportion.
struct Poll {
  static constexpr int64_t kStride = 256, kQuorum = 24;
  int64_t stride, quorum;

  explicit Poll(const Gather& gather)
      : stride(std::max<int64_t>(kStride / gather.options.slabs, 1)),
        quorum(std::clamp<int64_t>(kStride * kQuorum / gather.options.slabs, 1, kQuorum)) {}
};

// The set of pixels with votes has room even if no two votes agree, and is then two thirds full. The set of crowds
// has a slot for every `quorum` of those, and so is no fuller.
constexpr double kSlotsPerVote = 1.5;

struct Tally {
  KeySet pixels;
  uint32_t* votes;  // for each slot
};

struct PolledSamples {
  int64_t total, per_window, groups;
};

template <int kRank>
__global__ void __launch_bounds__(kBlockSize, 4)
    FindCrowds(const __grid_constant__ Windows windows, const __grid_constant__ ImageLayout image, const Poll poll,
               const PolledSamples samples, const Tally tally, const Crowds crowds) {
  // A sample at the same place in every stride could always be the same tap, or in the same group.
  const int64_t thread = int64_t{blockIdx.x} * kBlockSize + threadIdx.x;
  const int64_t number = thread * poll.stride + HashBelow(poll.stride, thread);
  if (number >= samples.total) return;

  const int64_t window_number = number / samples.per_window, pixel = window_number / samples.groups;
  const uint32_t in_window = number % samples.per_window, pixels = windows.geometry.output_pixels;
  const Portion from_pixel{0, static_cast<uint32_t>(pixel / pixels), static_cast<uint32_t>(pixel % pixels), 0};
  const Window<kRank> window = windows.At<kRank>(from_pixel, window_number % samples.groups);
  const uint32_t tap = in_window >> windows.part_bits, part = in_window - (tap << windows.part_bits);
  const auto probe = Probe<float, kRank>::Of(windows, window, tap, part);
  JD_UNROLL
  for (int corner = 0; corner < 1 << kRank; ++corner) {
    if (!probe.TakesShare(corner)) continue;
    const uint64_t key = Crowds::Key(image, image.GroupStart(window.image, window.group), probe.pixels[corner]);
    if (atomicAdd(tally.votes + tally.pixels.Insert(key), 1u) + 1 != poll.quorum) continue;
    crowds.keys.Insert(key);
    atomicAdd(crowds.count, 1u);
  }
}

// A thread takes one channel of one slot.
__global__ void __launch_bounds__(kBlockSize) AddCrowds(const Crowds crowds, const uint32_t group_width, float* dx) {
  if (!crowds.Any()) return;
  const uint64_t thread = uint64_t{blockIdx.x} * kBlockSize + threadIdx.x, slot = thread / group_width;
  if (slot >= crowds.keys.slots || !crowds.keys.Holds(slot)) return;
  float& total = dx[crowds.keys.KeyIn(slot) + thread % group_width];
  total = static_cast<float>(total + crowds.sums[thread]);
}

}  // namespace

// A bound on what `QueueFindCrowds` takes. It does not ask whether there may be crowds, since that can change with a
// batch of symbolic size.
WorkspaceSize CrowdsWorkspace(const Gather& gather) {
  if (!SumsInFloat32(gather)) return {};
  constexpr int64_t kPieces = 5;
  const Poll poll(gather);
  const double crowd_bytes = sizeof(KeySet::Entry) + sizeof(double) * gather.group_width();
  const double slot_bytes = sizeof(KeySet::Entry) + sizeof(uint32_t) + crowd_bytes / poll.quorum;
  const double polled_bytes = kSlotsPerVote * (1 << gather.geometry.rank) * slot_bytes;
  const double samples = 1.0 * gather.geometry.output_pixels * gather.groups * SamplesPerWindow(gather);
  WorkspaceSize size;
  // The counts of polled samples and of slots are rounded up.
  size.fixed = kPieces * Arena::kAlignment + static_cast<int64_t>(polled_bytes + crowd_bytes);
  size.per_image = static_cast<int64_t>(std::ceil(samples / poll.stride * polled_bytes));
  return size;
}

int64_t CrowdsLaunches(const Gather& gather) { return MayHaveCrowds(gather) ? 3 : 0; }

Crowds QueueFindCrowds(Stream stream, const Gather& gather, Workspace workspace) {
  if (!MayHaveCrowds(gather)) return {};
  const Poll poll(gather);
  const PolledSamples samples{gather.windows() * SamplesPerWindow(gather), SamplesPerWindow(gather), gather.groups};
  const int64_t polled = CeilDiv(samples.total, poll.stride);
  const auto tally_slots = static_cast<uint64_t>(kSlotsPerVote * (polled << gather.geometry.rank));
  const uint64_t crowd_slots = tally_slots / poll.quorum + 1;

  Arena arena(workspace, CrowdsWorkspace(gather).Bytes(gather));
  const Tally tally{{arena.Take<KeySet::Entry>(tally_slots), tally_slots}, arena.Take<uint32_t>(tally_slots)};
  const Crowds crowds{arena.Take<uint32_t>(1),
                      {arena.Take<KeySet::Entry>(crowd_slots), crowd_slots},
                      arena.Take<double>(crowd_slots * gather.group_width())};
  Check(cudaMemsetAsync(workspace.data, 0, arena.bytes_taken(), stream), "cudaMemsetAsync");
  WithRank(gather, [&](auto rank) {
    Launch(FindCrowds<decltype(rank)::value>, polled, kBlockSize, stream, Windows(gather), ImageLayout(gather), poll,
           samples, tally, crowds);
  });
  return crowds;
}

void QueueAddCrowds(Stream stream, const Gather& gather, const Crowds& crowds) {
  if (!MayHaveCrowds(gather)) return;
  Launch(AddCrowds, crowds.keys.slots * gather.group_width(), kBlockSize, stream, crowds,
         static_cast<uint32_t>(gather.group_width()), static_cast<float*>(gather.dx.data));
}

}  // namespace jax_deform::cuda
