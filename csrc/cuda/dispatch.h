// From a call's dtype, widths and rank to a kernel's template arguments.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "cuda/gather.h"
#include "cuda/lanes.h"

namespace jax_deform::cuda {

// Calls `body` with a value of the type.
template <class Body>
void WithDtype(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kFloat32) body(float{});
  if (dtype == Dtype::kFloat64) body(double{});
  if (dtype == Dtype::kBFloat16) body(BFloat16{});
  if (dtype == Dtype::kFloat16) body(Float16{});
}

// Calls `body` with the rank as a constant.
template <class Body>
void WithRank(const Gather& gather, const Body& body) {
  if (gather.geometry.rank == 1) body(std::integral_constant<int, 1>{});
  if (gather.geometry.rank == 2) body(std::integral_constant<int, 2>{});
  if (gather.geometry.rank == 3) body(std::integral_constant<int, 3>{});
}

// A wide lane must be aligned in every array, and must not straddle two offset groups or two planes.
inline bool AllowsWideLanes(const Gather& gather) {
  for (const void* data : {gather.x.data, gather.dx.data, gather.columns.data}) {
    if (reinterpret_cast<uintptr_t>(data) % kLaneBytes != 0) return false;
  }
  const int channels = kLaneBytes / SizeOf(gather.columns.dtype);
  return gather.group_width() % channels == 0 && gather.columns.plane_width % channels == 0;
}

// Calls `body` with a value of the widest `Lane` that the call allows.
template <class Body>
void WithLane(const Gather& gather, const Body& body) {
  WithDtype(gather.columns.dtype, [&](auto element) {
    using T = decltype(element);
    if (AllowsWideLanes(gather)) {
      body(Lane<T, kLaneBytes / sizeof(T)>{});
    } else {
      body(Lane<T, 1>{});
    }
  });
}

}  // namespace jax_deform::cuda
