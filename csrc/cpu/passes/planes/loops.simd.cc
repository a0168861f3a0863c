#include "cpu/passes/planes/locate.h"
#include "cpu/simd/stencil.h"

namespace jax_deform::cpu {
namespace {

// One sample's corners, for groups of kWidth channels.
template <int kRank, int kWidth, class Storage = float>
struct Cell {
  static constexpr int kCorners = 1 << kRank;
  using Piece = PieceOf<float, kWidth>;
  using Values = typename Piece::Values;

  const Storage* rows[kCorners / 2];
  Values weights[kCorners];
  Index pixel_stride;

  JD_INLINE Cell(const CellBlock& block, const Storage* plane, Index s) : pixel_stride(block.pixel_stride) {
    JD_UNROLL
    for (int j = 0; j < kCorners; ++j) {
      rows[j / 2] = plane + block.cells->row[j / 2][s];
      weights[j] = Broadcast<Piece::kHeld>(block.cells->weight[j][s]);
    }
  }

  JD_INLINE void Read(int channel, Values* corners) const {
    JD_UNROLL
    for (int j = 0; j < kCorners; j += 2) {
      const Storage *left = rows[j / 2] + channel, *right = left + pixel_stride;
      if constexpr (kWidth == 3) {  // One load each, whose spare element lies between the two pixels' ends.
        const Values first = LoadFew<4>(left), second = LoadFew<4>(right - 1);
        corners[j] = __builtin_shufflevector(first, first, 0, 1, 2, 2);
        corners[j + 1] = __builtin_shufflevector(second, second, 1, 2, 3, 3);
      } else {
        corners[j] = Piece::Read(left), corners[j + 1] = Piece::Read(right);
      }
    }
  }

  JD_INLINE Values Blend(const Values* corners) const {
    Values sum{};
    JD_UNROLL
    for (int j = 0; j < kCorners; ++j) sum = Fma(weights[j], corners[j], sum);
    return sum;
  }
};

template <class Piece>
JD_INLINE void AddToCorner(typename Piece::Values weight, typename Piece::Values gradient, float* corner) {
  Piece::Write(corner, Fma(weight, gradient, Piece::Read(corner)));
}

// One channel cannot fill a vector, so these vectors run across samples. A row of a cell is two adjacent elements.
template <int kRank>
void SampleOneChannel(const CellBlock block, const float* plane, int summed, float* columns) {
  constexpr int N = kLanes<float>;
  const int* column = block.pattern->column;
  const bool adjacent = summed == 1 && column[1] == 1 && column[block.count - 1] == block.count - 1;
  float values[kCellStride];
  for (Index s = 0; s < block.count; s += N) {
    Floats sum{};
    JD_UNROLL
    for (int row = 0; row < 1 << (kRank - 1); ++row) {
      Floats pair[2];
      GatherPairs(plane, block.cells->row[row] + s, pair);
      sum = Fma(Load<N>(block.cells->weight[2 * row] + s), pair[0], sum);
      sum = Fma(Load<N>(block.cells->weight[2 * row + 1] + s), pair[1], sum);
    }
    Store((adjacent && s + N <= block.count ? columns : values) + s, sum);
  }
  for (Index s = adjacent ? block.count / N * N : 0; s < block.count; s += summed) {
    float sum = 0;
    for (int tap = 0; tap < summed; ++tap) sum += values[s + tap];
    columns[column[s]] = sum;
  }
}

template <int kRank, int kWidth, class Storage>
__attribute__((noinline)) void SampleCells(const CellBlock block, const Storage* plane, int summed, float* columns) {
  using Sample = Cell<kRank, kWidth, Storage>;
  using Piece = typename Sample::Piece;
  constexpr int N = Piece::kWidth;
  const auto for_each_piece = [&](Index s, const auto& keep) JD_INLINE_LAMBDA {
    const Sample cell(block, plane, s);
    JD_UNROLL
    for (int c = 0; c < kWidth; c += N) {
      typename Piece::Values corners[Sample::kCorners];
      cell.Read(c, corners);
      keep(c, cell.Blend(corners));
    }
  };
  for (Index s = 0; summed == 1 && s < block.count; ++s) {
    float* column = columns + block.pattern->column[s];
    for_each_piece(s, [&](int c, auto values) JD_INLINE_LAMBDA { Piece::Write(column + c, values); });
  }
  for (Index first = 0; summed > 1 && first < block.count; first += summed) {
    typename Piece::Values sums[kWidth / N] = {};
    for (Index s = first; s < first + summed; ++s)
      for_each_piece(s, [&](int c, auto values) JD_INLINE_LAMBDA { sums[c / N] += values; });
    JD_UNROLL
    for (int c = 0; c < kWidth; c += N) Piece::Write(columns + block.pattern->column[first] + c, sums[c / N]);
  }
}

template <int kRank>
void DotsOfOneChannel(const CellBlock block, const float* plane, const float* cotangent, float* dots) {
  for (Index s = 0; s < block.count; ++s) {
    const float gradient = cotangent[block.pattern->column[s]];
    JD_UNROLL
    for (int row = 0; row < 1 << (kRank - 1); row += 2) {
      const auto pair = [&](int i) JD_INLINE_LAMBDA { return LoadPair(plane + block.cells->row[row + i][s]); };
      Store(dots + (s << kRank) + 2 * row, gradient * BitCast<Vector<float, 4>>(Vector<double, 2>{pair(0), pair(1)}));
    }
  }
}

template <int kRank, int kWidth, bool kColumns>
__attribute__((noinline)) void DotsOfCells(const CellBlock block, const float* plane, const float* cotangent,
                                           float* columns, float* dplane, float* dots) {
  using Sample = Cell<kRank, kWidth>;
  using Piece = typename Sample::Piece;
  for (Index s = 0; s < block.count; ++s) {
    const Sample cell(block, plane, s);
    const Index column = block.pattern->column[s];
    typename Piece::Values corners[Sample::kCorners], sums[Sample::kCorners];
    JD_UNROLL
    for (int c = 0; c < kWidth; c += Piece::kWidth) {
      cell.Read(c, corners);
      const auto gradient = Piece::Read(cotangent + column + c);
      JD_UNROLL
      for (int j = 0; j < Sample::kCorners; ++j)
        sums[j] = c ? Fma(gradient, corners[j], sums[j]) : gradient * corners[j];
      if constexpr (kColumns) Piece::Write(columns + column + c, cell.Blend(corners));
      if (!dplane) continue;
      JD_UNROLL
      for (int j = 0; j < Sample::kCorners; ++j) {
        float* const corner = dplane + (cell.rows[j / 2] - plane) + j % 2 * block.pixel_stride + c;
        AddToCorner<Piece>(cell.weights[j], gradient, corner);
      }
    }
    JD_UNROLL
    for (int j = 0; j < Sample::kCorners; j += 4)
      SumFour<float, Piece::kHeld>(sums + j, false, dots + (s << kRank) + j);
  }
}

// With a band, the samples that miss it are dropped first, without a branch. The others add their stray rows to a sink.
template <int kRank, int kWidth, bool kBanded>
__attribute__((noinline)) void ScatterCells(const CellBlock block, const float* cotangent, float* plane, Extent band) {
  using Piece = PieceOf<float, kWidth>;
  constexpr int kRows = 1 << (kRank - 1);
  const Cells& cells = *block.cells;
  const auto in_band = [&](int row, Index s) JD_INLINE_LAMBDA {
    return unsigned(cells.row[row][s] - band.first) < unsigned(band.end - band.first);
  };
  int count = block.count, kept[kBanded ? kCellStride : 1];
  float sink[kBanded ? kRows : 1][2][kWidth] = {};
  if constexpr (kBanded) {
    for (int s = 0; s < block.count; ++s) {
      kept[s] = 0;
      JD_UNROLL
      for (int row = 0; row < kRows; ++row) kept[s] |= in_band(row, s);
    }
    count = 0;
    for (int s = 0; s < block.count; ++s) {
      const int keep = kept[s];
      kept[count] = s, count += keep;
    }
  }

  for (Index i = 0; i < count; ++i) {
    const Index s = kBanded ? kept[i] : i;
    const float* gradient = cotangent + block.pattern->column[s];
    float* corners[2 * kRows];
    typename Piece::Values weights[2 * kRows];
    JD_UNROLL
    for (int j = 0; j < 2 * kRows; ++j) {
      corners[j] = plane + cells.row[j / 2][s] + j % 2 * block.pixel_stride;
      if constexpr (kBanded) corners[j] = Choose(in_band(j / 2, s), corners[j], sink[j / 2][j % 2]);
      weights[j] = Broadcast<Piece::kHeld>(cells.weight[j][s]);
    }
    JD_UNROLL
    for (int c = 0; c < kWidth; c += Piece::kWidth) {
      const auto values = Piece::Read(gradient + c);
      JD_UNROLL
      for (int j = 0; j < 2 * kRows; ++j) AddToCorner<Piece>(weights[j], values, corners[j] + c);
    }
  }
}

// Calls body(rank, width) with the compile-time form of each.
template <int kWidth = 64, class Body>
JD_INLINE void Specialise(const CellBlock& block, const Body& body) {
  if constexpr (IsPlaneWidth(kWidth)) {
    if (block.width == kWidth)
      return block.rank == 2 ? body(Constant<2>{}, Constant<kWidth>{}) : body(Constant<3>{}, Constant<kWidth>{});
  }
  if constexpr (kWidth > 1) Specialise<kWidth - 1>(block, body);
}

bool Locate(const CellBlock& block, int phase, const int* window_start, const Boundary* boundary, bool slopes) {
  const auto locate = [&](auto rank) {
    bool zeros = true;
    for (int axis = 0; axis < rank; ++axis) zeros &= boundary[axis] == Boundary::kZeros;
    const auto form = slopes ? (zeros ? LocateCells<rank, true, true> : LocateCells<rank, true, false>)
                             : (zeros ? LocateCells<rank, false, true> : LocateCells<rank, false, false>);
    return form(block, phase, window_start, boundary);
  };
  return block.rank == 2 ? locate(Constant<2>{}) : locate(Constant<3>{});
}

Extent FindExtent(const CellBlock& block) {
  const int *first_rows = block.cells->row[0], *last_rows = block.cells->row[(1 << (block.rank - 1)) - 1];
  int lowest = first_rows[0], highest = last_rows[0];
  for (int s = 0; s < block.count; ++s) lowest = Min(lowest, first_rows[s]), highest = Max(highest, last_rows[s]);
  return {lowest, highest + 1};
}

void Sample(const CellBlock& block, Dtype dtype, const void* plane, int summed, float* columns) {
  if (block.width == 1 && block.pixel_stride == 1 && dtype == Dtype::kFloat32)
    return (block.rank == 2 ? SampleOneChannel<2> : SampleOneChannel<3>)(block, static_cast<const float*>(plane),
                                                                         summed, columns);
  WithStorage(dtype, [&](auto storage) {
    using Storage = decltype(storage);
    if constexpr (!std::is_same_v<Storage, double>) {
      Specialise(block, [&](auto rank, auto width) {
        SampleCells<rank, width>(block, static_cast<const Storage*>(plane), summed, columns);
      });
    }
  });
}

bool Differentiate(const CellBlock& block, const float* plane, const float* cotangent, float* columns, float* dplane,
                   float* dots, float* doffset, float* dmask) {
  Specialise(block, [&](auto rank, auto width) {
    if constexpr (width == 1) {
      if (dplane) ScatterCells<rank, 1, false>(block, cotangent, dplane, {});
      DotsOfOneChannel<rank>(block, plane, cotangent, dots);
      if (columns) SampleOneChannel<rank>(block, plane, 1, columns);
    } else {
      (columns ? DotsOfCells<rank, width, true> : DotsOfCells<rank, width, false>)(block, plane, cotangent, columns,
                                                                                   dplane, dots);
    }
  });
  (block.rank == 2 ? CellGradients<2> : CellGradients<3>)(block, dots, doffset, dmask);
  return AreFinite<float>({dots, 0}, 1, block.count << block.rank);
}

void Scatter(const CellBlock& block, const float* cotangent, float* plane, const Extent* band) {
  Specialise(block, [&](auto rank, auto width) {
    band ? ScatterCells<rank, width, true>(block, cotangent, plane, *band)
         : ScatterCells<rank, width, false>(block, cotangent, plane, {});
  });
}

}  // namespace

constexpr PlaneLoops JD_VECTOR_SET::kPlaneLoops{Locate, FindExtent, Sample, Differentiate, Scatter};

}  // namespace jax_deform::cpu
