// Reads an image at located samples.
#include "cpu/engine/few_channels.h"
#include "cpu/engine/pieces.h"

namespace jax_deform::cpu {
namespace {

// Returns false if a result may not be finite. The careful form redoes only the results in `columns` that are not.
template <class Shape, class Piece, class T, class Storage>
__attribute__((noinline)) bool SamplePiece(const Footprints<T> f, const Storage* image, Index channels, Index summed,
                                           T* __restrict columns) {
  // With the weights in registers, taking one vector of all the corners at a time starts their cache misses soonest.
  using Part = std::conditional_t<Shape::kRows != 0, typename Piece::OneVector, Piece>;
  constexpr int kParts = Piece::kWidth / Part::kWidth;
  typename Part::Values total{};
  const auto sample_runs = [&](auto length) JD_INLINE_LAMBDA {
    constexpr bool kSums = std::is_integral_v<decltype(length)>;
    for (Index first = 0; first < f.count; first += length) {
      T* const column = columns + f.column[first];
      Piece::ForEach(channels, [&](Index c) JD_INLINE_LAMBDA {
        if constexpr (Shape::kCareful) {
          typename Piece::Values earlier{};
          Piece::Read(column + c).AddTo(earlier);
          if (AllFinite(earlier)) return;
        }
        const auto keep = [&](int part, const Part& result)
                              JD_INLINE_LAMBDA { result.Write(column + c + part * Part::kWidth), result.AddTo(total); };
        Part sums[kParts] = {};
        for (Index s = first; s < first + length; ++s) {
          FetchLaterCorners<Shape, Piece, false>(f, s, channels, image + c);
          const Footprint<Shape, Part, T> footprint(f, s);
          Repeat<kParts>(0, [&](int part) JD_INLINE_LAMBDA {
            const Part sample = footprint.Interpolate([&](int row, int step) JD_INLINE_LAMBDA {
              return Part::Read(image + c + footprint.ElementOf(row, step) + part * Part::kWidth);
            });
            kSums ? sums[part].Add(sample) : keep(part, sample);
          });
        }
        if (kSums) Repeat<kParts>(0, [&](int part) JD_INLINE_LAMBDA { keep(part, sums[part]); });
      });
    }
  };
  (Shape::kSupport != 0 && summed == 1) ? sample_runs(Constant<1>{}) : sample_runs(summed);
  return AllFinite(total);
}

// The arithmetic is that of Footprint::Interpolate. Returns false if a result may not be finite.
template <int kSupport, int kChannels, bool kCareful, class Storage>
__attribute__((noinline)) bool SampleFewChannels(const Footprints<float> f, const Storage* image, int summed,
                                                 float* columns) {
  constexpr int N = kLanes<float>, kLength = kSupport * kChannels;
  FetchLastRows<kSupport, kChannels>(f, image);
  const Index written_in_place = f.column_run >= f.count && summed == 1 ? f.count / N * N : 0;
  float samples[kSlotLength * kChannels];
  Floats total{};
  for (Index s = 0; s < f.count; s += N) {
    Floats down[kLength] = {}, sums[kChannels] = {};
    Repeat<0>(f.row_count, [&](int row) JD_INLINE_LAMBDA {
      Floats corners[kLength];
      ReadRow<kSupport, kChannels>(f, image, row, s, corners);
      JD_UNROLL
      for (int i = 0; i < kLength; ++i) {
        const float *const weight = f.rows[row].weight + s, *const across = f.across[i / kChannels].weight + s;
        if constexpr (kCareful) corners[i] = ((Load<N>(weight) != 0) & (Load<N>(across) != 0)) ? corners[i] : Floats{};
        Floats& sum = kSupport == 2 ? sums[i % kChannels] : down[i];
        sum = Fma(Load<N>(kSupport == 2 ? f.rows[row].masked[i / kChannels] + s : weight), corners[i], sum);
      }
    });
    JD_UNROLL
    for (int i = 0; kSupport != 2 && i < kLength; ++i)
      sums[i % kChannels] = Fma(Load<N>(f.across[i / kChannels].masked[0] + s), down[i], sums[i % kChannels]);
    for (const Floats sum : sums) total += sum;
    StoreInterleaved<kChannels>(sums, (s < written_in_place ? columns + f.column[0] : samples) + s * kChannels);
  }

  if (summed == 1) {
    ForEachColumnRun(f, written_in_place, [&](Index s, Index column, Index count) JD_INLINE_LAMBDA {
      CopyFloats(samples + s * kChannels, count * kChannels, columns + column);
    });
  }
  using Channels = Piece<float, kChannels>;
  for (Index first = 0; summed > 1 && first < f.count; first += summed) {
    Channels sum{};
    for (Index s = first; s < first + summed; ++s) sum.Add(Channels::Read(samples + s * kChannels));
    sum.Write(columns + f.column[first]);
  }
  return AllFinite(total);
}

template <class T>
bool Sample(const Footprints<T>& f, Dtype dtype, const void* data, int summed, T* columns, bool careful) {
  bool finite = true;
  if (HasFewChannels(f, dtype)) {
    WithFewChannels(f, dtype, data, [&](auto support, auto channels, auto* image) {
      if constexpr (std::is_same_v<T, float>) {
        finite = careful ? SampleFewChannels<support, channels, true>(f, image, summed, columns)
                         : SampleFewChannels<support, channels, false>(f, image, summed, columns);
      }
    });
    return finite;
  }
  WithImage<T>(dtype, data, [&](auto* image) {
    const auto sample = [&](auto shape) {
      CutIntoPieces<T>(f.width, [&](auto piece, int first, int channels) {
        finite &= SamplePiece<decltype(shape), decltype(piece)>(f, image + first, channels, summed, columns + first);
      });
    };
    careful ? sample(CarefulShape{}) : WithShape<std::decay_t<decltype(*image)>>(f, sample);
  });
  return finite;
}

}  // namespace

constexpr ForBothTypes<SampleLoop> JD_VECTOR_SET::kSampleLoops{Sample<float>, Sample<double>};

}  // namespace jax_deform::cpu
