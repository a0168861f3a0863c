// The kernels before and after the sort. Each has a thread for each sample.
#include "cuda/dispatch.h"
#include "cuda/layout.h"
#include "cuda/sorted/cells.h"
#include "cuda/sorted/steps.h"

namespace jax_deform::cuda {
namespace {

constexpr int kBlockSize = 256;
static_assert(kFanOut == kWarpSize, "a warp's samples are the children of one node");

template <class Real, int kRank>
__global__ void __launch_bounds__(kBlockSize, 4)
    FindCells(const __grid_constant__ Windows windows, const __grid_constant__ ImageLayout image,
              const __grid_constant__ Cells cells, const __grid_constant__ SortedList list, const SortArrays unsorted) {
  const uint32_t number = blockIdx.x * kBlockSize + threadIdx.x;
  if (number >= list.count) return;
  const auto [window, tap, sample] = NumberedSample<Real, kRank>::At(windows, number);
  unsorted.cells[number] = cells.Of(windows.geometry, image.examples.Of(window.image), window.group, sample);
  unsorted.samples[number] = number;
  if (number < list.node_count()) list.finished_children[number] = 0;
}

// A search for each cell costs the same however the samples lie.
JD_DEVICE uint32_t FirstAtOrAfter(uint32_t cell, const uint32_t* cells, uint32_t count) {
  uint32_t low = 0, high = count;
  while (low < high) {
    const uint32_t middle = (low + high) / 2;
    if (__ldg(cells + middle) < cell) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class Real, int kRank>
JD_DEVICE void DescribeSample(const Windows& windows, const ColumnsLayout& layout, const SortedList& list, uint32_t at,
                              uint32_t number) {
  auto [window, tap, sample] = NumberedSample<Real, kRank>::At(windows, number);
  list.rows[at] = static_cast<uint32_t>(layout.Row(window.image, window.pixel)) + (layout.tap_stride ? tap : 0);
  JD_UNROLL
  for (int axis = 0; axis < kRank; ++axis) {
    Span<Real>& span = sample.spans[axis];  // The list puts the even pixel first, and an even cell's is the high one.
    if (CellOf(span) % 2 == 0) span.weights = {span.weights.high, span.weights.low};
  }
  CornerWeights<Real, kRank> weights;
  JD_UNROLL
  for (int corner = 0; corner < 1 << kRank; ++corner) weights.of[corner] = sample.MaskedWeight(corner);
  *list.WeightsOf<Real, kRank>(at) = weights;
}

// The whole warp calls this when it has written a child of `node`. The warp that wrote the last one sums them all, in
// their own order, so no warp waits and the result does not depend on which it was.
JD_DEVICE bool WroteLastChild(const SortedList& list, uint32_t node) {
  __threadfence();
  __syncwarp();
  uint32_t earlier = 0;
  if (threadIdx.x % kWarpSize == 0) earlier = atomicAdd(list.finished_children + node, 1u);
  earlier = __shfl_sync(kWholeWarp, earlier, 0);
  __threadfence();
  __syncwarp();
  return earlier == kFanOut - 1;
}

// The warp's threads share out the node's corners and lanes. `first` is the first sample under it.
template <class L, int kRank>
JD_DEVICE void SumChildren(const SortedList& list, const ColumnsLayout& layout, const typename L::Element* cotangent,
                           uint32_t group, uint32_t first, int height) {
  using Real = typename L::Real;
  JD_NO_UNROLL
  for (uint32_t item = threadIdx.x % kWarpSize; (item >> kRank) * L::kCount < list.group_width; item += kWarpSize) {
    const uint32_t channel = (item >> kRank) * L::kCount;
    const int corner = item % (1 << kRank);
    L sum{};
    if (height == 1) {
      const auto* const lane = cotangent + layout.Channel(group * list.group_width + channel);
      JD_UNROLL_BY_4
      for (int i = 0; i < kFanOut; ++i) {
        const auto loaded = L::Raw::LoadReadOnly(layout.AtRow(lane, list.rows[first + i]));
        const Real weight = list.WeightsOf<Real, kRank>(first + i)->of[corner];
        sum.Add(weight, L::From(weight != 0 ? loaded : typename L::Raw{}));  // Zero must keep even an inf out.
      }
    } else {
      const uint32_t first_child = list.NodeOver(first, height - 1);
      JD_NO_UNROLL
      for (int i = 0; i < kFanOut; ++i)
        sum.Add(1, L::Load(list.SumsOf<Real, kRank>(first_child + i, corner) + channel));
    }
    sum.Store(list.SumsOf<Real, kRank>(list.NodeOver(first, height), corner) + channel);
  }
}

template <class L, int kRank>
__global__ void __launch_bounds__(kBlockSize, 3)
    BuildList(const __grid_constant__ Windows windows, const __grid_constant__ ColumnsLayout layout,
              const __grid_constant__ SortedList list, const SortArrays sorted, const uint32_t no_cell,
              const typename L::Element* cotangent) {
  const uint32_t at = blockIdx.x * kBlockSize + threadIdx.x;
  if (at <= no_cell) list.cell_starts[at] = FirstAtOrAfter(at, sorted.cells, list.count);
  if (at < list.count) DescribeSample<typename L::Real, kRank>(windows, layout, list, at, sorted.samples[at]);
  __syncwarp();

  JD_NO_UNROLL
  for (int height = 1; height <= kMaxHeight; ++height) {
    const uint32_t run = 1u << height * kFanOutBits, first = at & -run, last = first + run - 1;
    if (last >= list.count || sorted.cells[first] != sorted.cells[last] || sorted.cells[first] == no_cell) return;
    if (height > 1 && !WroteLastChild(list, list.NodeOver(at, height))) return;
    const uint32_t group = NumberedSample<typename L::Real, kRank>::GroupOf(windows, sorted.samples[first]);
    SumChildren<L, kRank>(list, layout, cotangent, group, first, height);
  }
}

}  // namespace

void QueueFindCells(Stream stream, const Gather& gather, SortArrays unsorted, const SortedList& list) {
  WithLaneAndRank(gather, [&](auto lane, auto rank) {
    Launch(FindCells<typename decltype(lane)::Real, decltype(rank)::value>, list.count, kBlockSize, stream,
           Windows(gather), ImageLayout(gather), Cells(gather), list, unsorted);
  });
}

void QueueBuildList(Stream stream, const Gather& gather, SortArrays sorted, const SortedList& list) {
  const uint32_t no_cell = Cells(gather).total;
  WithLaneAndRank(gather, [&](auto lane, auto rank) {
    using L = decltype(lane);
    Launch(BuildList<L, decltype(rank)::value>, std::max(list.count, no_cell + 1), kBlockSize, stream, Windows(gather),
           ColumnsLayout(gather), list, sorted, no_cell, static_cast<const typename L::Element*>(gather.columns.data));
  });
}

}  // namespace jax_deform::cuda
