// The image's gradient with the same bits on every run. The samples are sorted by cell, and then each pixel sums the
// samples of the cells around it, in that order.
//
// A crowded cell would keep one thread busy alone, so a tree of partial sums lies over the sorted samples. A node of
// height h covers an aligned run of 32^h samples. It is computed only if they share a cell, and it holds a sum for each
// corner. Any cell is then covered by at most 62 nodes of each height.
#include "cuda/cells.h"
#include "cuda/dispatch.h"
#include "cuda/for_each.h"
#include "cuda/probe.h"
#include "cuda/radix_sort.h"

namespace jax_deform::cuda {
namespace {

constexpr int kFanOutBits = 5, kFanOut = 1 << kFanOutBits;
constexpr int kMaxHeight = 30 / kFanOutBits;  // Samples are numbered in 31 bits.

template <class Real>
struct Leaf {
  int64_t row;  // of the cotangent
  Real fraction[kMaxRank], mask;
};

// jax_deform/_core/cuda_gather.py sizes the workspace for these arrays and the sort's.
template <class Real>
struct SortedSamples {
  Gather gather;
  CellNumbers cells;
  int count;
  const SortItem* sorted = nullptr;     // (cell, sample); a sample that reads no pixel has the cell `cells.total`
  int* cell_starts = nullptr;           // in `sorted`, for each cell and the one past them
  Leaf<Real>* leaves = nullptr;         // in the order of `sorted`
  Real* nodes = nullptr;                // (nodes, corners, group width)
  int first_node[kMaxHeight + 1] = {};  // by height

  JD_DEVICE Real* NodeAt(int height, int index, int corner, int channel) const {
    const int64_t node = first_node[height] + index;
    return nodes + ((node << gather.geometry.rank) + corner) * gather.group_width() + channel;
  }

  // Adds what a node, or at height 0 a sample, gives to one corner. `channel` counts from the start of `group`.
  template <class L>
  JD_DEVICE void AddNode(int height, int index, int corner, int group, int channel, L& sum) const {
    if (height > 0) return sum.Add(1, L::Load(NodeAt(height, index, corner, channel)));
    const Leaf<Real> leaf = leaves[index];
    const Real weight = CornerWeight(leaf.fraction, corner, gather.geometry.rank);
    if (weight == 0) return;
    const int64_t element = leaf.row + gather.columns.Channel(group * gather.group_width() + channel);
    sum.Add(weight, L::Load(static_cast<const typename L::Element*>(gather.columns.data) + element).Times(leaf.mask));
  }

  template <class L>
  JD_DEVICE void AddCell(int cell, int corner, int group, int channel, L& sum) const {
    const int end = cell_starts[cell + 1];
    for (int at = cell_starts[cell]; at < end;) {
      int height = 0;
      for (int64_t run = kFanOut; (at & (run - 1)) == 0 && run <= end - at; run *= kFanOut) ++height;
      AddNode(height, at >> (height * kFanOutBits), corner, group, channel, sum);
      at += 1 << (height * kFanOutBits);
    }
  }
};

template <class Real, int kRank>
struct FindCell : SortedSamples<Real> {
  SortItem* unsorted;

  JD_DEVICE int CellOf(const Sample& sample) const {
    const Geometry& geometry = this->gather.geometry;
    const int level = sample.tap / (geometry.taps / geometry.level_count);
    Neighbours<Real> neighbours[kRank];
    LocateSample<Real, kRank>(this->gather, sample, neighbours);
    int cell = 0;
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      const int size = geometry.levels[level].shape[axis], along_axis = CellAlongAxis(neighbours[axis], size);
      if (along_axis == kOutside) return this->cells.total;
      cell = cell * (size + 1) + along_axis;
    }
    return this->cells.First(this->gather.dx.Example(sample.image), sample.group, level) + cell;
  }

  JD_DEVICE void operator()(int64_t index) const {
    unsorted[index] = {CellOf(SampleAt(this->gather, index)), static_cast<int>(index)};
  }
};

struct FindCellStart {
  const SortItem* sorted;
  int count;
  int* cell_starts;

  JD_DEVICE void operator()(int64_t cell) const {
    int low = 0, high = count;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (sorted[middle].key < cell) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    cell_starts[cell] = low;
  }
};

template <class Real, int kRank>
struct DescribeLeaf : SortedSamples<Real> {
  JD_DEVICE void operator()(int64_t index) const {
    const auto probe = Probe<Real, kRank>::Of(this->gather, SampleAt(this->gather, this->sorted[index].value));
    Leaf<Real> leaf{probe.row, {}, probe.mask};
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) leaf.fraction[axis] = probe.fraction[axis];
    this->leaves[index] = leaf;
  }
};

// A thread for each node of one height, corner and lane.
template <class L>
struct SumNode : SortedSamples<typename L::Real> {
  int height;

  JD_DEVICE void operator()(int64_t index) const {
    const int lanes = this->gather.group_width() / L::kCount, rank = this->gather.geometry.rank;
    const int node = static_cast<int>(index / lanes >> rank), shift = height * kFanOutBits;
    const int cell = this->sorted[node << shift].key;
    if (cell == this->cells.total || cell != this->sorted[((node + 1) << shift) - 1].key) return;
    const int corner = static_cast<int>(index / lanes & ((1 << rank) - 1));
    const int group = this->cells.GroupOf(cell), channel = static_cast<int>(index % lanes) * L::kCount;
    L sum{};
    for (int i = 0; i < kFanOut; ++i) this->AddNode(height - 1, node * kFanOut + i, corner, group, channel, sum);
    sum.Store(this->NodeAt(height, node, corner, channel));
  }
};

// A thread for each lane of dx.
template <class L>
struct SumPixel : SortedSamples<typename L::Real> {
  JD_DEVICE void operator()(int64_t index) const {
    const Gather& gather = this->gather;
    const Geometry& geometry = gather.geometry;
    const int64_t element = index * L::kCount, row = element / gather.channels, example = row / geometry.input_pixels;
    const int in_row = static_cast<int>(element % gather.channels), pixel = row % geometry.input_pixels;
    const int group = in_row / gather.group_width(), channel = in_row % gather.group_width();
    int level = geometry.level_count - 1;
    while (geometry.levels[level].first_pixel > pixel) --level;
    const int* const shape = geometry.levels[level].shape;

    Sides sides[kMaxRank] = {};
    int choices = 1, rest = pixel - geometry.levels[level].first_pixel;
    JD_UNROLL
    for (int axis = kMaxRank - 1; axis >= 0; --axis) {
      if (axis >= geometry.rank) continue;
      sides[axis] = Sides::Of(geometry.boundary[axis], rest % shape[axis], shape[axis]);
      rest /= shape[axis];
      choices *= sides[axis].count;
    }

    auto* const dx = static_cast<typename L::Real*>(gather.dx.data) + element;
    L sum = L::Load(dx);
    for (int choice = 0; choice < choices; ++choice) {  // One side on each axis is one corner of one cell.
      int cell = 0, corner = 0, digits = choice;
      JD_UNROLL
      for (int axis = 0; axis < kMaxRank; ++axis) {
        if (axis >= geometry.rank) continue;
        const int side = sides[axis][digits % sides[axis].count];
        digits /= sides[axis].count;
        cell = cell * (shape[axis] + 1) + side / 2;
        corner = corner * 2 + side % 2;
      }
      this->AddCell(this->cells.First(example, group, level) + cell, corner, group, channel, sum);
    }
    sum.Store(dx);
  }
};

template <class Real>
SortedSamples<Real> SortSamples(Stream stream, const Gather& gather, Workspace workspace) {
  Require(gather.samples() <= INT32_MAX, "a reproducible gradient must have at most ", INT32_MAX, " samples, got ",
          gather.samples());
  const int count = static_cast<int>(gather.samples());
  SortedSamples<Real> samples{gather, CellNumbers(gather.geometry, gather.dx.examples, gather.groups), count};
  int64_t nodes = 0;
  for (int height = 1; height <= kMaxHeight; ++height) {
    samples.first_node[height] = static_cast<int>(nodes);
    nodes += count >> (height * kFanOutBits);
  }
  Arena arena(workspace);
  const RadixSort sort(arena, count);
  samples.cell_starts = arena.Take<int>(samples.cells.total + 1);
  samples.leaves = arena.Take<Leaf<Real>>(count);
  samples.nodes = arena.Take<Real>((nodes << gather.geometry.rank) * gather.group_width());

  WithRank(gather, [&](auto rank) {
    constexpr int kRank = decltype(rank)::value;
    ForEach(stream, count, FindCell<Real, kRank>{samples, sort.input()});
    samples.sorted = sort.Sort(stream, samples.cells.total);
    ForEach(stream, count, DescribeLeaf<Real, kRank>{samples});
  });
  ForEach(stream, samples.cells.total + 1, FindCellStart{samples.sorted, count, samples.cell_starts});
  return samples;
}

}  // namespace

void ScatterInSortedOrder(Stream stream, const Gather& gather, Workspace workspace) {
  if (gather.samples() == 0) return;
  WithLane(gather, [&](auto lane) {
    using L = decltype(lane);
    const auto samples = SortSamples<typename L::Real>(stream, gather, workspace);
    for (int height = 1; height <= kMaxHeight; ++height) {
      const int64_t corners = int64_t{samples.count >> (height * kFanOutBits)} << gather.geometry.rank;
      ForEach(stream, corners * (gather.group_width() / L::kCount), SumNode<L>{samples, height});
    }
    ForEach(stream, gather.dx.size() / L::kCount, SumPixel<L>{samples});
  });
}

}  // namespace jax_deform::cuda
