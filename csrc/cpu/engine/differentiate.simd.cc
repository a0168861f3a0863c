// The gradients of offsets and masks, in two steps. The first takes the dot product of each sample's cotangent with
// each of its corners. The second, with vectors across samples, combines those dot products by the weights and their
// slopes.
#include "cpu/engine/few_channels.h"
#include "cpu/engine/pieces.h"

namespace jax_deform::cpu {
namespace {

// Two neighbouring corners in each of kRows rows. A linear footprint is one set of these, and a wider one is several.
template <int kRows>
struct CornerPairs {
  int rows[kRows], steps[2];
};

// The arrays of a DifferentiateLoop, from the first channel of a piece on.
template <class T, class Storage>
struct Arrays {
  const Storage* image;
  const T* cotangent;
  T *columns, *dx;

  Arrays From(Index c) const {
    return {image + c, cotangent + c, columns ? columns + c : nullptr, dx ? dx + c : nullptr};
  }
};

// Stores the dot products as [sample][row][step], or with `add` adds them to what an earlier piece stored.
// kIsWhole says that `pairs` is the whole footprint and that the scale is 1. Only then may the columns
// and dx be written.
template <int kRows, class Piece, bool kIsWhole, bool kColumns, bool kDx, class T, class Storage>
__attribute__((noinline)) void DotsOfPiece(const Footprints<T> f, const CornerPairs<kRows> pairs,
                                           const Arrays<T, Storage> arrays, Index channels, bool add, T* dots) {
  using Part = typename Piece::OneVector;
  using Shape = Shape<kIsWhole ? 2 : 0, kIsWhole ? kRows : 0>;
  constexpr int kCorners = 2 * kRows;
  for (Index s = 0; s < f.count; ++s) {
    const Index column = f.column[s];
    const Footprint<Shape, Part, T> footprint(f, s);
    Index elements[kCorners];
    JD_UNROLL
    for (int i = 0; i < kCorners; ++i) {
      elements[i] = footprint.ElementOf(kIsWhole ? i / 2 : pairs.rows[i / 2], kIsWhole ? i % 2 : pairs.steps[i % 2]);
    }
    Vector<T, Piece::kHeld> sums[kCorners] = {};
    Piece::ForEach(channels, [&](Index first) JD_INLINE_LAMBDA {
      FetchLaterCorners<Shape, Piece, false>(f, s, channels, arrays.image + first);
      if (kDx) FetchLaterCorners<Shape, Piece, true>(f, s, channels, arrays.dx + first);
      Repeat<Piece::kVectors>(0, [&](int v) JD_INLINE_LAMBDA {
        const Index c = first + v * Part::kWidth;
        const Part gradient = Part::Read(arrays.cotangent + column + c);
        Part corners[kCorners];
        JD_UNROLL
        for (int i = 0; i < kCorners; ++i) {
          corners[i] = Part::Read(arrays.image + elements[i] + c);
          const bool starts = v == 0 && !Piece::kRepeats;
          sums[i] = starts ? gradient.vectors[0] * corners[i].vectors[0]
                           : Fma(gradient.vectors[0], corners[i].vectors[0], sums[i]);
        }
        const auto corner = [&](int row, int step) JD_INLINE_LAMBDA { return corners[2 * row + step]; };
        const auto in_dx = [&](int row, int step) JD_INLINE_LAMBDA { return arrays.dx + elements[2 * row + step] + c; };
        if (kColumns) footprint.Interpolate(corner).Write(arrays.columns + column + c);
        if (kDx) footprint.Spread(gradient, in_dx);
      });
    });
    JD_UNROLL
    for (int i = 0; i < kCorners; i += 4) SumFour<T, Piece::kHeld>(sums + i, add, dots + s * kCorners + i);
  }
}

template <int kRows, bool kIsWhole, class T, class Storage>
void DotsOfPairs(const Footprints<T>& f, const CornerPairs<kRows>& pairs, const Arrays<T, Storage>& arrays,
                 T (*dots)[kSlotLength]) {
  constexpr int kCorners = 2 * kRows;
  alignas(64) T by_sample[kSlotLength * kCorners];
  std::memset(by_sample + f.count * kCorners, 0, kSampleAlignment * kCorners * sizeof(T));
  CutIntoPieces<T>(f.width, [&](auto piece, int first, int channels) {
    // Half-precision images seldom come with dx, so their loops leave dx to the scatter.
    WithConstant<0, kIsWhole>(arrays.columns != nullptr, [&](auto columns) {
      WithConstant<0, kIsWhole && std::is_same_v<T, Storage>>(arrays.dx != nullptr, [&](auto dx) {
        DotsOfPiece<kRows, decltype(piece), kIsWhole, decltype(columns)::value, decltype(dx)::value>(
            f, pairs, arrays.From(first), channels, first > 0, by_sample);
      });
    });
  });
  for (int first = 0; first < kCorners; first += 4) {
    T* to[4];
    for (int i = 0; i < 4; ++i) to[i] = dots[pairs.rows[(first + i) / 2] * f.support + pairs.steps[i % 2]];
    for (Index s = 0; s < f.count; s += kLanes<T>) {
      Vector<T> by_corner[4];
      LoadColumns<T>([&](int lane) JD_INLINE_LAMBDA { return by_sample + (s + lane) * kCorners + first; }, by_corner);
      JD_UNROLL
      for (int i = 0; i < 4; ++i) Store(to[i] + s, by_corner[i]);
    }
  }
}

template <class T>
bool IsOneSetOfPairs(const Footprints<T>& f) {
  return f.support == 2 && f.rank > 1 && f.scale == 1;
}

template <class T, class Storage>
void DotsOfChannels(const Footprints<T>& f, const Arrays<T, Storage>& arrays, T (*dots)[kSlotLength]) {
  if (IsOneSetOfPairs(f)) {
    return f.rank == 2 ? DotsOfPairs<2, true>(f, {{0, 1}, {0, 1}}, arrays, dots)
                       : DotsOfPairs<4, true>(f, {{0, 1, 2, 3}, {0, 1}}, arrays, dots);
  }
  for (int row = 0; row < f.row_count; row += 2) {
    for (int step = 0; step < f.support; step += 2)
      DotsOfPairs<2, false>(f, {{row, Min(row + 1, f.row_count - 1)}, {step, Min(step + 1, f.support - 1)}}, arrays,
                            dots);
  }
}

// The products are rounded and added in the order in which SumFour adds the lanes of a padded piece.
template <int kSupport, int kChannels, class Storage>
__attribute__((noinline)) void DotsOfFewChannels(const Footprints<float> f, const Storage* image,
                                                 const float* cotangent, float (*dots)[kSlotLength]) {
  constexpr int N = kLanes<float>;
  FetchLastRows<kSupport, kChannels>(f, image);
  const Index read_in_place = f.column_run >= f.count ? f.count / N * N : 0;
  float copied[kSlotLength * kChannels];
  std::memset(copied + f.count * kChannels, 0, N * kChannels * sizeof(float));
  ForEachColumnRun(f, read_in_place, [&](Index s, Index column, Index count) JD_INLINE_LAMBDA {
    CopyFloats(cotangent + column, count * kChannels, copied + s * kChannels);
  });
  for (Index s = 0; s < f.count; s += N) {
    Floats gradient[kChannels];
    LoadInterleaved<kChannels>((s < read_in_place ? cotangent + f.column[0] : copied) + s * kChannels, gradient);
    Repeat<0>(f.row_count, [&](int row) JD_INLINE_LAMBDA {
      Floats corners[kSupport * kChannels];
      ReadRow<kSupport, kChannels>(f, image, row, s, corners);
      JD_UNROLL
      for (int step = 0; step < kSupport; ++step) {
        Floats dot{};
        JD_UNROLL
        for (int c = 0; c < kChannels; ++c) dot += gradient[c] * corners[step * kChannels + c];
        Store(dots[row * kSupport + step] + s, dot);
      }
    });
  }
}

// Sums the last kAxes axes out of the dot products. sums[0] is the value, and the others are its slopes along those
// axes. A dot product with a weight of zero is skipped, so that an inf or NaN there does not reach the result.
template <int kAxes, int kSupport, class T>
JD_INLINE void SumAxes(const Slot<T>* slots, int support, const T (*&dots)[kSlotLength], Index s, Vector<T>* sums,
                       Vector<T>& total) {
  constexpr int N = kLanes<T>;
  if constexpr (kAxes == 0) {
    total += sums[0] = Load<N>(*dots++ + s);
  } else {
    const auto add = [](Vector<T> weight, Vector<T> term, Vector<T>& sum)
                         JD_INLINE_LAMBDA { sum = weight != 0 ? Fma(weight, term, sum) : sum; };
    JD_UNROLL
    for (int i = 0; i <= kAxes; ++i) sums[i] = Vector<T>{};
    Repeat<kSupport>(support, [&](int i) JD_INLINE_LAMBDA {
      Vector<T> inner[kAxes];
      SumAxes<kAxes - 1, kSupport>(slots + support, support, dots, s, inner, total);
      add(Load<N>(slots[i].slope + s), inner[0], sums[1]);
      JD_UNROLL
      for (int k = 0; k < kAxes; ++k) add(Load<N>(slots[i].weight + s), inner[k], sums[k ? k + 1 : 0]);
    });
  }
}

// Returns false if a dot product may not be finite.
template <int kRank, int kSupport, class T>
bool CombineDots(const Footprints<T> f, const GradientScratch<T> out) {
  Vector<T> total{};
  for (Index s = 0; s < f.count; s += kLanes<T>) {
    const T(*dots)[kSlotLength] = out.dots;
    Vector<T> sums[kRank + 1];
    SumAxes<kRank, kSupport>(f.axes, kSupport ? kSupport : f.support, dots, s, sums, total);
    // A weight of zero along one axis may have hidden the NaN that a non-finite offset gives the weights along another.
    Vector<T> weights = Load<kLanes<T>>(f.axes->weight + s);
    for (int axis = 1; axis < kRank; ++axis) weights += Load<kLanes<T>>(f.axes[axis * f.support].weight + s);
    for (Vector<T>& sum : sums) sum += weights - weights;
    Store(out.dmask + s, sums[0]);
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) sums[axis + 1] *= Load<kLanes<T>>(f.mask + s);
    StoreInterleaved<kRank>(sums + 1, out.doffset + s * kRank);
  }
  return AllFinite(total);
}

template <class T>
bool Differentiate(const Footprints<T>& f, Dtype dtype, const void* data, const T* cotangent, T* columns, T* dx,
                   const GradientScratch<T>& out) {
  const bool few = HasFewChannels(f, dtype), visited_once = !few && IsOneSetOfPairs(f);
  // A scatter of its own must come first, because the columns may overwrite the cotangent.
  if (dx && !(visited_once && dtype == kDtypeOf<T>))
    JD_VECTOR_SET::kScatterLoops.Of<T>()(f, cotangent, dx, nullptr, false);
  if (few) {
    WithFewChannels(f, dtype, data, [&](auto support, auto channels, auto* image) {
      if constexpr (std::is_same_v<T, float>) DotsOfFewChannels<support, channels>(f, image, cotangent, out.dots);
    });
  } else {
    WithImage<T>(dtype, data, [&](auto* image) {
      DotsOfChannels(f, Arrays<T, std::decay_t<decltype(*image)>>{image, cotangent, columns, dx}, out.dots);
    });
  }
  const bool finite = WithConstant<1, kMaxRank>(
      f.rank, [&](auto rank) { return f.support == 2 ? CombineDots<rank, 2>(f, out) : CombineDots<rank, 0>(f, out); });
  const SampleLoop<T> sample = JD_VECTOR_SET::kSampleLoops.Of<T>();
  if (columns && !(visited_once ? finite : sample(f, dtype, data, 1, columns, false)))
    sample(f, dtype, data, 1, columns, true);
  return finite;
}

}  // namespace

constexpr ForBothTypes<DifferentiateLoop> JD_VECTOR_SET::kDifferentiateLoops{Differentiate<float>,
                                                                             Differentiate<double>};

}  // namespace jax_deform::cpu
