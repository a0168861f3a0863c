// From a call's dtype, widths and rank to a kernel's template arguments.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "cuda/gather.h"
#include "cuda/lanes.h"

namespace jax_deform::cuda {

// Calls `body` with the rank as a constant.
template <class Body>
void WithRank(const Gather& gather, const Body& body) {
  if (gather.geometry.rank == 1) body(std::integral_constant<int, 1>{});
  if (gather.geometry.rank == 2) body(std::integral_constant<int, 2>{});
  if (gather.geometry.rank == 3) body(std::integral_constant<int, 3>{});
}

// A wide lane must be aligned in every array, and must not straddle two offset groups or two planes.
inline bool AllowsWideLanes(const Gather& gather) {
  for (const void* data :
       {gather.x.data, gather.dx.data, gather.dx_so_far.data, gather.columns.data, gather.columns_out.data}) {
    if (reinterpret_cast<uintptr_t>(data) % kLaneBytes != 0) return false;
  }
  const int channels = kLaneBytes / SizeOf(gather.columns.dtype);
  return gather.group_width() % channels == 0 && gather.columns.plane_width % channels == 0;
}

// Calls `body` with a value of the widest `Lane` that the call allows, and the rank as a constant.
template <class Body>
void WithLaneAndRank(const Gather& gather, const Body& body) {
  const auto with_lane = [&](auto lane) { WithRank(gather, [&](auto rank) { body(lane, rank); }); };
  const auto with_element = [&](auto element) {
    using T = decltype(element);
    AllowsWideLanes(gather) ? with_lane(Lane<T, kLaneBytes / sizeof(T)>{}) : with_lane(Lane<T, 1>{});
  };
  const Dtype dtype = gather.columns.dtype;
  if (dtype == Dtype::kFloat32) with_element(float{});
  if (dtype == Dtype::kBFloat16) with_element(BFloat16{});
  if (dtype == Dtype::kFloat16) with_element(Float16{});
  if (dtype == Dtype::kFloat64) with_lane(Lane<double, 1>{});  // One channel is already half a wide lane.
}

}  // namespace jax_deform::cuda
