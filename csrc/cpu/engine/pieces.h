// What the loops share that take one sample at a time, with vectors across its channels.
//
// Such a loop is compiled for a few shapes of footprint and for a few pieces, which are runs of channels that fit in
// registers. A group of any width is cut into pieces, and the loop goes over the block once for each kind of piece.
#pragma once

#include "cpu/engine/footprints.h"
#include "cpu/simd/convert.h"

namespace jax_deform::cpu {
namespace {

constexpr int kMostVectors = 4;  // in a piece

// With kIsRepeated, a loop takes any number of such pieces in a row.
template <class T, int kChannels, bool kIsRepeated = false>
struct Piece {
  static constexpr bool kRepeats = kIsRepeated;
  static constexpr int kWidth = kChannels, kVectors = CeilDiv(kWidth, kLanes<T>);
  // Two or three floats are padded to the four lanes that every CPU has.
  static constexpr bool kPadded = std::is_same_v<T, float> && kWidth > 1 && kWidth <= 4;
  static constexpr int kHeld = kPadded ? 4 : kWidth / kVectors;

  using Values = Vector<T, kHeld>;
  using OneVector = Piece<T, kWidth / kVectors>;

  Values vectors[kVectors];

  // Calls body(first channel) for each piece of `channels` channels.
  template <class Body>
  static JD_INLINE void ForEach(Index channels, const Body& body) {
    Index first = 0;
    do body(first);
    while (kRepeats && (first += kWidth) < channels);
  }

  template <class Storage>
  static JD_INLINE Piece Read(const Storage* from) {
    Piece piece;
    if constexpr (kPadded) {
      piece.vectors[0] = LoadFew<kWidth>(from);
    } else {
      for (int v = 0; v < kVectors; ++v) piece.vectors[v] = Load<kHeld>(from + v * kHeld);
    }
    return piece;
  }

  JD_INLINE void Write(T* to) const {
    if constexpr (kPadded) {
      StoreFew<kWidth>(to, vectors[0]);
    } else {
      for (int v = 0; v < kVectors; ++v) Store(to + v * kHeld, vectors[v]);
    }
  }

  JD_INLINE void Add(const Piece& other) {
    for (int v = 0; v < kVectors; ++v) vectors[v] += other.vectors[v];
  }

  JD_INLINE Piece Times(Values weight) const {
    Piece product;
    for (int v = 0; v < kVectors; ++v) product.vectors[v] = weight * vectors[v];
    return product;
  }

  JD_INLINE void AddScaled(Values weight, const Piece& other) {
    for (int v = 0; v < kVectors; ++v) vectors[v] = Fma(weight, other.vectors[v], vectors[v]);
  }

  // Adds the vectors to `total`, which then shows whether they were all finite.
  JD_INLINE void AddTo(Values& total) const {
    for (int v = 0; v < kVectors; ++v) total += vectors[v];
  }
};

// Calls body(piece, first channel, channels) for each kind of piece that a group of `width` channels is cut into.
template <class T, int kWidth = kMostVectors * kLanes<T>, class Body>
JD_INLINE void CutIntoPieces(int width, const Body& body, int first = 0) {
  if (const int channels = (width - first) / kWidth * kWidth) {
    constexpr bool kIsWidest = kWidth == kMostVectors * kLanes<T>;
    channels > kWidth ? body(Piece<T, kWidth, kIsWidest>{}, first, channels)
                      : body(Piece<T, kWidth>{}, first, channels);
    first += channels;
  }
  constexpr int kNext = kWidth <= 4 && Piece<T, kWidth>::kPadded ? kWidth - 1 : kWidth / 2;
  if constexpr (kNext > 0) CutIntoPieces<T, kNext>(width, body, first);
}

// The size of a footprint, where 0 stands for any.
template <int kSupportIfKnown, int kRowsIfKnown, bool kIsCareful = false>
struct Shape {
  static constexpr int kSupport = kSupportIfKnown, kRows = kRowsIfKnown;
  static constexpr bool kCareful = kIsCareful;
};

using CarefulShape = Shape<0, 0, true>;

// Calls body(shape). Each shape costs build time, so only those of linear filters are compiled for every dtype.
template <class Storage, class T, class Body>
JD_INLINE void WithShape(const Footprints<T>& f, const Body& body) {
  if (f.scale == 1) {
    if (f.support == 2 && f.rank == 2) return body(Shape<2, 2>{});
    if (f.support == 2 && f.rank == 3) return body(Shape<2, 4>{});
    if constexpr (std::is_same_v<Storage, float>) {
      if (f.support == 1) return body(Shape<1, 1>{});
      if (f.support == 2) return body(Shape<2, 1>{});
      if (f.support == 4) return body(Shape<4, 0>{});
    }
  }
  body(Shape<0, 0>{});
}

// Calls body(i) for each i below `count`. If the count is known as kCount, the loop is unrolled.
template <int kCount, class Body>
JD_INLINE void Repeat(int count, const Body& body) {
  if constexpr (kCount > 0) {
    JD_UNROLL
    for (int i = 0; i < kCount; ++i) body(i);
  } else {
    _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i) body(i);
  }
}

// Whether the filter gives a corner any weight. A sample whose offset is not finite has NaN weights, and no corners.
template <class T>
JD_INLINE bool HasWeight(const Footprints<T>& f, int row, int step, Index s) {
  const T down = f.rows[row].weight[s], across = f.across[step].weight[s];
  return ((down < 0) | (down > 0)) & ((across < 0) | (across > 0));
}

// One sample's footprint. If the shape is known, the weights and indices are read once for all the sample's channels.
template <class Shape, class Piece, class T>
class Footprint {
  using Values = typename Piece::Values;
  static constexpr int kRows = Shape::kRows, kSupport = Shape::kSupport;

 public:
  JD_INLINE Footprint(const Footprints<T>& f, Index s) : f_(f), s_(s) {
    for (int row = 0; row < kRows; ++row) {
      row_starts_[row] = f.rows[row].element[s];
      for (int step = 0; kSupport == 2 && step < 2; ++step) weights_[row][step] = Lanes(f.rows[row].masked[step]);
    }
    for (int step = 0; step < kSupport; ++step) steps_[step] = f.Step(step, s);
  }

  JD_INLINE Index IndexOf(int row, int step) const {
    return (kRows ? row_starts_[row] : f_.rows[row].element[s_]) + (kSupport ? steps_[step] : f_.Step(step, s_));
  }
  // Where a corner's channels start. Only the shape of any size has a scale other than 1.
  JD_INLINE Index ElementOf(int row, int step) const { return IndexOf(row, step) * (kSupport ? 1 : f_.scale); }

  // The sample, times its mask. corner(row, step along the row) gives each corner's channels.
  template <class Corner>
  JD_INLINE Piece Interpolate(const Corner& corner) const {
    const auto channels = [&](int row, int step) JD_INLINE_LAMBDA -> Piece {
      return !Shape::kCareful || HasWeight(f_, row, step, s_) ? corner(row, step) : Piece{};
    };
    Piece sum{};
    if (HasCornerWeights()) {
      ForEachPair([&](int row, int step, Values weight)
                      JD_INLINE_LAMBDA { sum.AddScaled(weight, channels(row, step)); });
      return sum;
    }
    Repeat<kSupport>(f_.support, [&](int step) JD_INLINE_LAMBDA {
      Piece down{};
      Repeat<kRows>(f_.row_count,
                    [&](int row) JD_INLINE_LAMBDA { down.AddScaled(Lanes(f_.rows[row].weight), channels(row, step)); });
      sum.AddScaled(Lanes(f_.across[step].masked[0]), down);
    });
    return sum;
  }

  // The adjoint, which adds the sample's cotangent to the channels at corner(row, step).
  template <class Corner>
  JD_INLINE void Spread(const Piece& cotangent, const Corner& corner) const {
    const auto add = [&](int row, int step, Values weight, const Piece& term) JD_INLINE_LAMBDA {
      T* const channels = corner(row, step);
      Piece sum = Piece::Read(channels);
      sum.AddScaled(weight, term);
      sum.Write(channels);
    };
    if (HasCornerWeights())
      return ForEachPair([&](int row, int step, Values weight) JD_INLINE_LAMBDA { add(row, step, weight, cotangent); });
    Piece shares[kMaxSupport];
    Repeat<kSupport>(f_.support, [&](int step) JD_INLINE_LAMBDA {
      shares[step] = cotangent.Times(Lanes(f_.across[step].masked[0]));
    });
    Repeat<kRows>(f_.row_count, [&](int row) JD_INLINE_LAMBDA {
      const Values weight = Lanes(f_.rows[row].weight);
      Repeat<kSupport>(f_.support, [&](int step) JD_INLINE_LAMBDA { add(row, step, weight, shares[step]); });
    });
  }

 private:
  // This sample's weight in every lane.
  JD_INLINE Values Lanes(const T* weights) const { return Broadcast<Piece::kHeld>(weights[s_]); }
  JD_INLINE bool HasCornerWeights() const { return (kSupport ? kSupport : f_.support) == 2; }

  template <class Body>
  JD_INLINE void ForEachPair(const Body& body) const {
    Repeat<kRows>(f_.row_count, [&](int row) JD_INLINE_LAMBDA {
      Repeat<2>(2, [&](int step) JD_INLINE_LAMBDA {
        body(row, step, kRows ? weights_[row][step] : Lanes(f_.rows[row].masked[step]));
      });
    });
  }

  const Footprints<T>& f_;
  const Index s_;
  Index row_starts_[kRows + 1], steps_[kSupport + 1];
  Values weights_[kRows + 1][2];
};

// A wide group's corners take so many instructions that the processor cannot see as far as the next cache misses. So
// this fetches a piece of each corner of a later sample.
template <class Shape, class Piece, bool kWrite, class T, class Storage>
JD_INLINE void FetchLaterCorners(const Footprints<T>& f, Index s, Index width, const Storage* channels) {
  if constexpr (Piece::kVectors == kMostVectors && Shape::kRows > 0) {
    constexpr Index kChannelsAhead = 1024;
    if (!f.image_is_cold) return;
    const Index later = Min<Index>(s + CeilDiv(kChannelsAhead, width), f.count - 1);
    Repeat<Shape::kRows * Shape::kSupport>(0, [&](int i) JD_INLINE_LAMBDA {
      const Storage* corner =
          channels + f.rows[i / Shape::kSupport].element[later] + f.Step(i % Shape::kSupport, later);
      JD_UNROLL
      for (int c = 0; c < (Shape::kRows == 4 ? 1 : Piece::kWidth); c += 64 / sizeof(Storage))
        __builtin_prefetch(corner + c, kWrite);
    });
  }
}

// Calls body(image), with the image as a pointer to its dtype. Only float64 data is summed in double.
template <class T, class Body>
JD_INLINE void WithImage(Dtype dtype, const void* image, const Body& body) {
  WithStorage(dtype, [&](auto storage) {
    using Storage = decltype(storage);
    if constexpr (std::is_same_v<T, double> == std::is_same_v<Storage, double>)
      body(static_cast<const Storage*>(image));
  });
}

}  // namespace
}  // namespace jax_deform::cpu
