// Adding samples' cotangents to the image gradient. Each element gets its terms in the order (sample, corner).
#pragma once

#include "cpu/simd/sampling_routines.h"
#include "cpu/simd/stencil.h"

namespace jax_deform::cpu {
namespace {

template <class T>
bool Touches(int rank, Corners<T> corners, Index count, Band band) {
  unsigned lowest = band.count;
  for (int j = 0; j < 1 << rank && lowest == band.count; ++j) {
    for (Index s = 0; s < count; ++s) {
      const unsigned number = band.Number(corners.pixel[j * corners.stride + s]);
      lowest = number < lowest ? number : lowest;
    }
  }
  return lowest < band.count;
}

template <class T, class Piece>
JD_INLINE void AddScaled(Piece, T weight, typename Piece::Values gradient, T* to) {
  Piece::Write(to, Fma(Broadcast<Piece::kHeld>(weight), gradient, Piece::Read(to)));
}

// Lists the samples that have a corner in the band, without a branch. Returns their number.
template <class T, int kRank>
Index ListTouching(Corners<T> corners, Index count, Band band, int* list) {
  JD_INDEPENDENT
  for (Index s = 0; s < count; ++s) {
    int touches = 0;
    JD_UNROLL
    for (int j = 0; j < 1 << kRank; ++j) touches |= band.Number(corners.pixel[j * corners.stride + s]) < band.count;
    list[s] = touches;
  }
  Index listed = 0;
  for (Index s = 0; s < count; ++s) {
    const int touches = list[s];
    list[listed] = static_cast<int>(s), listed += touches;
  }
  return listed;
}

// Any share of groups of any width. `dx` starts at the band.
template <class T, int kRank>
__attribute__((noinline)) void ScatterAny(Corners<T> corners, Index count, Channels channels, Share share, Band band,
                                          Columns<const T> cotangent, Rows<T> dx) {
  constexpr int kCorners = 1 << kRank;
  const Index width = channels.width(), begin = share.first_channel, end = share.end_channel;
  const auto add_sample = [&](Index s, Index pixel, Index tap, Index group) JD_INLINE_LAMBDA {
    const Index channel = Max(group, begin), length = Min(group + width, end) - channel;
    const T* gradient = ColumnAt(cotangent, pixel, tap, channel);
    unsigned number[kCorners], highest = 0;
    T weight[kCorners];
    JD_UNROLL
    for (int j = 0; j < kCorners; ++j) {
      number[j] = band.Number(corners.pixel[j * corners.stride + s]);
      highest = Max(number[j], highest), weight[j] = corners.weight[j * corners.stride + s];
    }
    const auto add = [&](int first_corner, auto corner_count) JD_INLINE_LAMBDA {
      ForEachVector<kLanes<T>>(length, [&](Index c, auto n) JD_INLINE_LAMBDA {
        const Piece<T, n> piece;
        const auto values = piece.Read(gradient + c);
        JD_UNROLL
        for (int i = 0; i < kCorners; ++i) {
          const int j = first_corner + i;
          if (i < corner_count)
            AddScaled(piece, weight[j], values, dx.data + number[j] * dx.stride + (channel - begin) + c);
        }
      });
    };
    if (highest < band.count) return add(0, Constant<kCorners>{});
    _Pragma("GCC unroll 1") for (int j = 0; j < kCorners; ++j) {
      if (number[j] < band.count) add(j, Constant<1>{});
    }
  };
  ForEachGroup<0>(count, channels, begin / width * width, end,
                  [&](Index first, Index taps, Index pixel, Index group) JD_INLINE_LAMBDA {
                    for (Index tap = 0; tap < taps; ++tap) add_sample(first + tap, pixel, tap, group);
                  });
}

// The same for a thin band. Most samples miss such a band, and most of the others have only some corners in it, which
// no branch could predict. So the corners in the band are collected first, without branches. `list` is scratch.
template <class T, int kRank>
__attribute__((noinline)) void ScatterToThinBand(Corners<T> corners, Index count, Channels channels, Share share,
                                                 Band band, Columns<const T> cotangent, Rows<T> dx, int* list) {
  constexpr int kCorners = 1 << kRank, kSamplesAtOnce = 64;
  struct Term {
    const T* gradient;
    unsigned pixel;
    int channel, length;
    T weight;
  } terms[kSamplesAtOnce * kCorners];
  const int width = channels.width(), points = channels.points();
  const Index listed = ListTouching<T, kRank>(corners, count, band, list);
  for (Index first = 0; first < listed; first += kSamplesAtOnce) {
    Term* next = terms;
    for (Index i = first; i < Min(first + kSamplesAtOnce, listed); ++i) {
      const int s = list[i], point = s % points, group = point / channels.taps * width;
      const int channel = Max(group, share.first_channel), length = Min(group + width, share.end_channel) - channel;
      if (length <= 0) continue;
      const T* gradient = ColumnAt(cotangent, s / points, point % channels.taps, channel);
      // Other cores wrote the cotangent, and no prefetcher can guess which of it is wanted.
      for (int c = 0; c < length; c += 64 / sizeof(T)) __builtin_prefetch(gradient + c);
      JD_UNROLL
      for (int j = 0; j < kCorners; ++j) {
        const unsigned pixel = band.Number(corners.pixel[j * corners.stride + s]);
        *next = {gradient, pixel, channel - share.first_channel, length, corners.weight[j * corners.stride + s]};
        next += pixel < band.count;
      }
    }
    for (const Term* at = terms; at < next; ++at) {
      const Term term = *at;
      T* const sums = dx.data + term.pixel * dx.stride + term.channel;
      ForEachVector<kLanes<T>>(term.length, [&](Index c, auto n) JD_INLINE_LAMBDA {
        const Piece<T, n> piece;
        AddScaled(piece, term.weight, piece.Read(term.gradient + c), sums + c);
      });
    }
  }
}

// Whole groups of a narrow width, whose corners all have an address.
template <class T, int kRank, int kWidth>
__attribute__((noinline)) void ScatterNarrow(const Stencils<T> all, Channels channels, Share share,
                                             Columns<const T> cotangent) {
  constexpr PieceOf<T, kWidth> piece;
  const Index begin = share.first_channel;
  ForEachGroup<kWidth>(all.count, channels, begin, share.end_channel,
                       [&](Index s, auto taps, Index pixel, Index channel) JD_INLINE_LAMBDA {
                         for (Index tap = 0; tap < taps; ++tap) {
                           const Stencil<T, T, 1 << kRank> stencil(all, s + tap);
                           JD_UNROLL
                           for (int c = 0; c < kWidth; c += piece.kWidth) {
                             const auto values = piece.Read(ColumnAt(cotangent, pixel, tap, channel + c));
                             JD_UNROLL
                             for (int j = 0; j < 1 << kRank; ++j)
                               AddScaled(piece, stencil.weights[j], values, stencil.values[j] + (channel - begin) + c);
                           }
                         }
                       });
}

// A mispredicted branch costs more than a narrow group does, so corners outside the band add to the sink instead.
// They take turns among its slots, so that one addition need not wait for another.
template <class T>
__attribute__((noinline)) Stencils<T> StencilsOf(int rank, Corners<T> corners, Index count, int width, Band band,
                                                 Rows<T> dx, ScatterScratch<T> scratch) {
  for (int j = 0; j < 1 << rank; ++j) {
    const auto sink = reinterpret_cast<uintptr_t>(scratch.sink) + j * (kSinkSlack * sizeof(T) >> rank);
    const uintptr_t step = RoundUp(width, 4) * sizeof(T), wrap = (kSinkSlack * sizeof(T) >> rank) - 1;
    FindAddresses(corners.pixel + j * corners.stride, count, band, dx.data, dx.stride * sizeof(T),
                  scratch.address.data + j * scratch.address.stride,
                  [&](uintptr_t s) { return sink + (s * step & wrap); });
  }
  return {{scratch.address.data, scratch.address.stride}, {corners.weight, corners.stride}, count};
}

template <class T>
void Scatter(int rank, Corners<T> corners, int pixels, Channels channels, Share share, Columns<const T> cotangent,
             Rows<T> dx, ScatterScratch<T> scratch) {
  const Band band{unsigned(share.first_pixel), unsigned(share.end_pixel - share.first_pixel)};
  const int width = channels.width(), step = static_cast<int>(scratch.address.stride / channels.points());
  const bool whole_groups = share.first_channel % width == 0 && share.end_channel % width == 0;
  dx.data += share.first_pixel * dx.stride;
  for (int first = 0; first < pixels; first += step) {
    const Index count = Index{step < pixels - first ? step : pixels - first} * channels.points();
    const Corners<T> own = corners.From(Index{first} * channels.points());
    // Neighbouring samples mostly land near each other, so they often miss the band together.
    if (!Touches(rank, own, count, band)) continue;
    const Columns<const T> gradient{ColumnAt(cotangent, first, 0, 0), cotangent.pixel_stride, cotangent.tap_stride};
    WithRank(rank, [&](auto fixed_rank) {
      if (scratch.list)
        return ScatterToThinBand<T, fixed_rank>(own, count, channels, share, band, gradient, dx, scratch.list);
      WithWidth<T, fixed_rank>(whole_groups ? width : 0, [&](auto fixed_width) {
        if constexpr (fixed_width == 0) {
          ScatterAny<T, fixed_rank>(own, count, channels, share, band, gradient, dx);
        } else {
          ScatterNarrow<T, fixed_rank, fixed_width>(StencilsOf(rank, own, count, width, band, dx, scratch), channels,
                                                    share, gradient);
        }
      });
    });
  }
}

}  // namespace
}  // namespace jax_deform::cpu
