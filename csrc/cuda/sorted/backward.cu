// The backward pass with the same bits on every run. The samples are sorted by cell, and then each pixel sums the
// samples of the cells around it, in that order. A visit without atomics gives the other results.
#include "cuda/passes.h"
#include "cuda/sorted/cells.h"
#include "cuda/sorted/steps.h"
#include "cuda/visit.h"

namespace jax_deform::cuda {
namespace {

constexpr int64_t kMaxSamples = INT32_MAX, kMaxCells = INT32_MAX - 1, kMaxRows = UINT32_MAX;

int64_t ListLength(const Gather& gather) { return gather.samples() << gather.part_bits(); }

int64_t CotangentRows(const Gather& gather) {
  return gather.columns.size() / gather.columns.plane_width * gather.columns.planes;
}

bool HasFewEnough(const Gather& gather) {
  return ListLength(gather) <= kMaxSamples && CotangentRows(gather) <= kMaxRows &&
         CellsPerImage(gather) <= kMaxCells / gather.dx.examples;
}

int64_t CornerBytes(const Gather& gather) { return SizeOf(Accumulation(gather.dx.dtype)) << gather.geometry.rank; }

// A bound on what `Queue` takes. There are fewer than `samples / 31` nodes.
WorkspaceSize WorkspaceOf(const Gather& gather) {
  constexpr int64_t kPieces = 10;
  const int64_t node = CornerBytes(gather) * gather.group_width() + sizeof(uint32_t);
  const int64_t sample =
      3 * sizeof(uint32_t) + kSortBytesPerItem + CornerBytes(gather) + CeilDiv<int64_t>(node, kFanOut - 1);
  WorkspaceSize size;
  size.fixed = kSortFixedBytes + kPieces * Arena::kAlignment;
  size.per_example = CellsPerImage(gather) * sizeof(uint32_t);
  size.per_pixel = gather.samples_per_pixel() * sample << gather.part_bits();
  return size;
}

SortedList TakeList(const Gather& gather, Arena& arena) {
  SortedList list{};
  list.count = static_cast<uint32_t>(ListLength(gather));
  list.group_width = gather.group_width();
  for (int height = 1; height <= kMaxHeight; ++height) {
    list.first_node[height + 1] = list.first_node[height] + (list.count >> height * kFanOutBits);
  }
  list.cell_starts = arena.Take<uint32_t>(Cells(gather).total + 1);
  list.rows = arena.Take<uint32_t>(list.count);
  list.weights = arena.Take<char>(CornerBytes(gather) * list.count);
  list.nodes = arena.Take<char>(CornerBytes(gather) * list.group_width * list.node_count());
  list.finished_children = arena.Take<uint32_t>(list.node_count());
  return list;
}

void Queue(Stream stream, const Gather& gather, Workspace workspace) {
  Require(HasFewEnough(gather), "a sorted gradient must have at most ", kMaxSamples, " samples, ", kMaxRows,
          " rows of cotangent and ", kMaxCells, " cells, got ", ListLength(gather), " samples, ", CotangentRows(gather),
          " rows and ", gather.dx.examples, " images of ", CellsPerImage(gather), " cells");

  Arena arena(workspace, WorkspaceOf(gather).Bytes(gather));
  const SortedList list = TakeList(gather, arena);
  const SortArrays unsorted{arena.Take<uint32_t>(list.count), arena.Take<uint32_t>(list.count)};
  QueueFindCells(stream, gather, unsorted, list);
  QueueBuildList(stream, gather, Sort(stream, unsorted, list.count, Cells(gather).total, arena), list);
  QueueSumPixels(stream, gather, list);
  QueueVisit(stream, gather, false);
}

}  // namespace

bool CanSortOneImage(const Gather& gather) { return CellsPerImage(gather) <= kMaxCells; }

Pass SortedBackward(const Gather& gather) {
  Require(CanSortOneImage(gather), "with reproducible=True, the offset groups times the cells of one image ",
          "must be at most ", kMaxCells, ", got ", CellsPerImage(gather));
  const int64_t sorting = SortLaunches(ListLength(gather), gather.dx.examples * CellsPerImage(gather));
  Pass pass{"sorted", Queue, 3 + sorting + VisitLaunches(gather, false), WorkspaceOf(gather)};
  pass.can_round_dx = true;
  pass.is_too_large = !HasFewEnough(gather);
  return pass;
}

}  // namespace jax_deform::cuda
