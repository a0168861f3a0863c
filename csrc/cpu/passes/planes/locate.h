// From offsets to cells in one loop, and from a cell's dot products to its gradients. Both vectorise across samples.
#pragma once

#include "common/coordinates.h"
#include "cpu/passes/planes/loops.h"
#include "cpu/simd/shuffle.h"

namespace jax_deform::cpu {
namespace {

using Floats = Vector<float>;
using Ints = Vector<int, kLanes<float>>;

JD_INLINE Floats Where(Ints condition, Floats value) { return BitCast<Floats>(condition & BitCast<Ints>(value)); }
JD_INLINE Floats Either(Floats a, Floats b) { return BitCast<Floats>(BitCast<Ints>(a) | BitCast<Ints>(b)); }

// The weights have the very bits of the general pass's, so a result does not show which pass made it.
template <int kRank, bool kSlopes, bool kAllZeros>
bool LocateCells(const CellBlock block, int phase, const int* window_start, const Boundary* boundary) {
  constexpr int N = kLanes<float>, kRows = 1 << (kRank - 1);
  const CellPattern& pattern = *block.pattern;
  Cells& cells = *block.cells;
  const Floats one = Broadcast<N>(1.f), far = Broadcast<N>(float{kFarOffset});
  // Beyond the border, "edge" gives all the weight to the nearest pixel, however far the sample is.
  Floats fades[kRank];
  Ints start[kRank], reach[kRank];
  for (int axis = 0; axis < kRank; ++axis) {
    const bool zeros = kAllZeros || boundary[axis] == Boundary::kZeros;
    fades[axis] = Broadcast<N>(zeros ? 1.f : 0.f), reach[axis] = Broadcast<N>(zeros ? 2 : 1);
    start[axis] = Broadcast<N>(window_start[axis]);
  }

  Floats spoilt{};
  for (Index s = 0; s < block.count; s += N) {
    const Floats mask = Load<N>(block.mask + s);
    Floats offset[kRank], factor[kRank][2], zero_or_nan = mask - mask;
    Ints rows[kRows] = {Load<N>(pattern.first + phase + s)};
    LoadInterleaved<kRank>(block.offset + s * kRank, offset);
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      zero_or_nan = Fma(offset[axis], Floats{}, zero_or_nan);
      const Floats near = Min(Max(offset[axis], -far), far), whole = Floor(near), fraction = near - whole;
      const Ints low = start[axis] + Load<N>(pattern.step[axis] + phase + s) + Convert<int, N>(whole);
      const Ints cell = Min(Max(low, Ints{}), Load<N>(pattern.last_cell[axis] + phase + s));
      const Ints moved = kAllZeros ? cell - low : Min(Max(cell - low, -reach[axis]), reach[axis]);
      const Ints inside = moved == 0, before = moved == 1, after = moved == -1;
      const Floats faded = kAllZeros ? fraction : fades[axis] * fraction;
      factor[axis][0] =
          Either(Where(inside, one - fraction), Where(before, kAllZeros ? faded : (one - fades[axis]) + faded));
      factor[axis][1] = Either(Where(inside, fraction), Where(after, one - faded));
      if constexpr (kSlopes) {
        Store(cells.factor[axis][0] + s, factor[axis][0]), Store(cells.factor[axis][1] + s, factor[axis][1]);
        Store(cells.factor[axis][2] + s, Either(Where(inside, -one), Where(before, fades[axis])));
        Store(cells.factor[axis][3] + s, Either(Where(inside, one), Where(after, -fades[axis])));
      }
      rows[0] += cell * Load<N>(pattern.pitch[axis] + phase + s);
    }
    spoilt = Either(spoilt, zero_or_nan);

    JD_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Ints element = rows[0];
      Floats weight = mask;
      JD_UNROLL
      for (int axis = 0; axis < kRank - 1; ++axis) {
        const int side = SideOf(row, axis, kRank - 1);
        if (side) element += Load<N>(pattern.pitch[axis] + phase + s);
        weight *= factor[axis][side];
      }
      Store(cells.row[row] + s, element);
      Store(cells.weight[2 * row] + s, weight * factor[kRank - 1][0]);
      Store(cells.weight[2 * row + 1] + s, weight * factor[kRank - 1][1]);
    }
  }
  return AllZero(spoilt);
}

// `dots` has each sample's dot product of its cotangent with each corner.
template <int kRank>
void CellGradients(const CellBlock block, const float* dots, float* doffset, float* dmask) {
  constexpr int N = kLanes<float>, kCorners = 1 << kRank;
  for (Index s = 0; s < block.count; s += N) {
    // Row kRank is the value, and the others are its slopes. The axes are summed out from the last.
    Floats terms[kRank + 1][kCorners], slopes[kRank];
    JD_UNROLL
    for (int j = 0; j < kCorners; j += 4) LoadColumns(dots + s * kCorners + j, kCorners, terms[kRank] + j);
    JD_UNROLL
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const auto blend = [&](int first_factor, const Floats* pair) JD_INLINE_LAMBDA {
        const auto* factor = block.cells->factor[axis] + first_factor;
        return Fma(Load<N>(factor[1] + s), pair[1], Load<N>(factor[0] + s) * pair[0]);
      };
      JD_UNROLL
      for (int pair = 0; pair < 1 << axis; ++pair) {
        terms[axis][pair] = blend(2, terms[kRank] + 2 * pair);
        JD_UNROLL
        for (int row = axis + 1; row <= kRank; ++row) terms[row][pair] = blend(0, terms[row] + 2 * pair);
      }
    }
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) slopes[axis] = Load<N>(block.mask + s) * terms[axis][0];
    StoreInterleaved<kRank>(slopes, doffset + s * kRank);
    Store(dmask + s, terms[kRank][0]);
  }
}

}  // namespace
}  // namespace jax_deform::cpu
