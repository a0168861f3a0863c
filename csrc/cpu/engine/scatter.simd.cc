// Adds samples' cotangents to the image's gradient. Each element gets its terms in the order (sample, row, step), so
// its bits do not depend on where blocks and bands begin.
#include "cpu/engine/pieces.h"

namespace jax_deform::cpu {
namespace {

// The samples to take, and the band that their corners must lie in.
struct Selection {
  const int* samples;
  int count;
  Band band;
};

// No branch could predict which corners a selective loop must skip. So the loop adds to those too, but in `discarded`.
template <class Shape, class Piece, bool kSelective, class T>
__attribute__((noinline)) void ScatterPiece(const Footprints<T> f, const Selection selection, const T* cotangent,
                                            Index channels, T* dx) {
  const unsigned band_size = selection.band.end - selection.band.first;
  Piece discarded[4] = {};
  for (Index i = 0; i < selection.count; ++i) {
    const Index s = kSelective ? selection.samples[i] : i;
    const T* const column = cotangent + f.column[s];
    const Footprint<Shape, Piece, T> footprint(f, s);
    Piece::ForEach(channels, [&](Index c) JD_INLINE_LAMBDA {
      if (!kSelective) FetchLaterCorners<Shape, Piece, true>(f, s, channels, dx + c);
      footprint.Spread(Piece::Read(column + c), [&](int row, int step) JD_INLINE_LAMBDA {
        T* const corner = dx + c + footprint.ElementOf(row, step);
        if constexpr (!kSelective) return corner;
        const bool in_band = static_cast<unsigned>(footprint.IndexOf(row, step) - selection.band.first) < band_size;
        const bool is_kept = in_band & (!Shape::kCareful || HasWeight(f, row, step, s));
        return Choose(is_kept, corner, reinterpret_cast<T*>(discarded + row % 2 * 2 + step % 2));
      });
    });
  }
}

// Lists the samples that may have a corner in the band, and returns their number.
template <class T>
int ListSamplesIn(const Footprints<T>& f, Band band, int* samples) {
  constexpr int N = kLanes<float>;
  int count = 0;
  for (int s = 0; s < f.count; s += N) {
    Vector<int, N> lowest = Load<N>(f.rows->element + s), highest = lowest, back{}, forth{};
    const auto include = [&](const Slot<T>* slots, int slot_count, auto& low, auto& high) JD_INLINE_LAMBDA {
      Repeat<0>(slot_count - 1, [&](int i) JD_INLINE_LAMBDA {
        low = Min(low, Load<N>(slots[i + 1].element + s)), high = Max(high, Load<N>(slots[i + 1].element + s));
      });
    };
    include(f.rows, f.row_count, lowest, highest);
    include(f.across, f.support, back, forth);
    const auto touches = (lowest + back < band.end) & (highest + forth >= band.first);
    if (!Any(touches)) continue;
    for (int lane = 0; lane < Min(N, f.count - s); ++lane) samples[count] = s + lane, count -= touches[lane];
  }
  return count;
}

template <class T>
void Scatter(const Footprints<T>& f, const T* cotangent, T* dx, const Band* band, bool careful) {
  int samples[kSlotLength];
  Selection selection{samples, f.count, band ? *band : Band{0, INT32_MAX}};
  if (band || careful) selection.count = ListSamplesIn(f, selection.band, samples);
  if (band && selection.count == f.count && Contains(*band, JD_VECTOR_SET::kLocateLoops.Of<T>().reach(f)))
    band = nullptr;
  const auto scatter = [&](auto shape) {
    using Shape = decltype(shape);
    CutIntoPieces<T>(f.width, [&](auto piece, int first, int channels) {
      using Piece = decltype(piece);
      const auto loop = band ? ScatterPiece<Shape, Piece, true, T> : ScatterPiece<Shape, Piece, Shape::kCareful, T>;
      loop(f, selection, cotangent + first, channels, dx + first);
    });
  };
  careful ? scatter(CarefulShape{}) : WithShape<T>(f, scatter);
}

}  // namespace

constexpr ForBothTypes<ScatterLoop> JD_VECTOR_SET::kScatterLoops{Scatter<float>, Scatter<double>};

}  // namespace jax_deform::cpu
