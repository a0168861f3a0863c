// Reading an image at located samples, and the gradients of that, vectorised across channels.
#pragma once

#include "cpu/simd/gradients.h"
#include "cpu/simd/sampling_routines.h"
#include "cpu/simd/stencil.h"

namespace jax_deform::cpu {
namespace {

template <class T>
__attribute__((noinline)) Stencils<T> StencilsOf(const Points<T>& points, const int* pixels, Channels channels,
                                                 Image image) {
  const Index stride = points.corners.stride;
  for (int j = 0; j < 1 << points.rank; ++j) {
    FindAddresses(pixels + j * stride, RoundUp(points.count, kSampleAlignment), {0, 1u << 31}, image.data,
                  channels.count * SizeOf(image.dtype), points.address + j * stride,
                  [&](Index) { return reinterpret_cast<uintptr_t>(image.zeros); });
  }
  return {{points.address, stride}, {points.corners.weight, stride}, points.count};
}

// Calls body(storage, rank, width) with the compile-time form of each.
template <class T, class Body>
JD_INLINE void Specialise(Dtype dtype, int rank, Channels channels, Body&& body) {
  WithStorage(dtype, [&](auto storage) {
    if constexpr (std::is_same_v<T, double> == std::is_same_v<decltype(storage), double>) {
      WithRank(rank, [&](auto fixed_rank) {
        WithWidth<decltype(storage), fixed_rank>(channels.width(),
                                                 [&](auto width) { body(storage, fixed_rank, width); });
      });
    }
  });
}

template <class T, class Storage, int kRank, int kWidth>
__attribute__((noinline)) void SampleAs(const Stencils<T> all, Channels channels, Columns<T> out) {
  constexpr int kCorners = 1 << kRank;
  const Index width = channels.width();
  const bool summed = out.tap_stride == 0;
  const auto sample = [&](const Stencil<T, Storage, kCorners>& stencil, auto piece, Index channel) JD_INLINE_LAMBDA {
    typename decltype(piece)::Values values[kCorners];
    stencil.Read(piece, channel, values);
    return stencil.Blend(values);
  };
  ForEachGroup<kWidth>(
      all.count, channels, 0, channels.count, [&](Index s, auto taps, Index pixel, Index channel) JD_INLINE_LAMBDA {
        T* column = ColumnAt(out, pixel, 0, channel);
        if constexpr (kWidth == 0) {
          for (Index tap = 0; tap < taps; ++tap, column += out.tap_stride) {
            const Stencil<T, Storage, kCorners> stencil(all, s + tap);
            ForEachVector<kLanes<T>>(width, [&](Index c, auto n) JD_INLINE_LAMBDA {
              const Piece<T, n> piece;
              const auto values = sample(stencil, piece, channel + c);
              piece.Write(column + c, summed && tap > 0 ? piece.Read(column + c) + values : values);
            });
          }
        } else {
          constexpr PieceOf<T, kWidth> piece;
          constexpr int N = piece.kWidth;
          const auto for_each_piece = [&](Index tap, auto keep) JD_INLINE_LAMBDA {
            const Stencil<T, Storage, kCorners> stencil(all, s + tap);
            JD_UNROLL
            for (int c = 0; c < kWidth; c += N) keep(c, sample(stencil, piece, channel + c));
          };
          if (summed && taps > 1) {
            typename decltype(piece)::Values sums[kWidth / N] = {};
            for (Index tap = 0; tap < taps; ++tap)
              for_each_piece(tap, [&](int c, auto values) JD_INLINE_LAMBDA { sums[c / N] += values; });
            JD_UNROLL
            for (int c = 0; c < kWidth; c += N) piece.Write(column + c, sums[c / N]);
            return;
          }
          for (Index tap = 0; tap < taps; ++tap, column += out.tap_stride)
            for_each_piece(tap, [&](int c, auto values) JD_INLINE_LAMBDA { piece.Write(column + c, values); });
        }
      });
}

template <class T>
void Sample(const Points<T>& points, Channels channels, Image image, Columns<T> out) {
  const Stencils<T> all = StencilsOf(points, points.corners.pixel, channels, image);
  Specialise<T>(image.dtype, points.rank, channels, [&](auto storage, auto rank, auto width) {
    SampleAs<T, decltype(storage), rank, width>(all, channels, out);
  });
}

// Takes the dot product of each sample's cotangent with each of its corners, and resamples while they are loaded.
template <class T, class Storage, int kRank, int kWidth>
__attribute__((noinline)) void TakeDots(const Stencils<T> all, Channels channels, Columns<const T> cotangent,
                                        Columns<T> out, T* dots) {
  constexpr int kCorners = 1 << kRank, kDots = DotsPerSample(kRank), N = kLanes<T>;
  const Index width = channels.width();
  ForEachGroup<kWidth>(
      all.count, channels, 0, channels.count, [&](Index first, auto taps, Index pixel, Index channel) JD_INLINE_LAMBDA {
        for (Index tap = 0, s = first; tap < taps; ++tap, ++s) {
          const Stencil<T, Storage, kCorners> stencil(all, s);
          const T* gradient = ColumnAt(cotangent, pixel, tap, channel);
          const auto span = [&](Index begin, Index end, auto piece) JD_INLINE_LAMBDA {
            typename decltype(piece)::Values sums[kDots] = {}, values[kCorners];
            for (Index c = begin; c < end; c += piece.kWidth) {
              stencil.Read(piece, channel + c, values);
              const auto factor = piece.Read(gradient + c);
              JD_UNROLL
              for (int j = 0; j < kCorners; ++j) sums[j] = Fma(factor, values[j], sums[j]);
              if (out.data) piece.Write(ColumnAt(out, pixel, tap, channel + c), stencil.Blend(values));
            }
            JD_UNROLL
            for (int j = 0; j < kDots; j += 4) {
              if constexpr (kWidth == 1) {
                Store(dots + s * kDots + j, Vector<T, 4>{sums[j][0], sums[j + 1][0], sums[j + 2][0], sums[j + 3][0]});
              } else {
                SumFour<T, piece.kHeld>(sums + j, begin > 0, dots + s * kDots + j);
              }
            }
          };
          if constexpr (kWidth > 0) {
            span(0, kWidth, PieceOf<T, kWidth>{});
          } else {
            const Index whole = width / N * N;
            if (whole > 0) span(0, whole, Piece<T, N>{});
            if (whole < width)
              ForEachRemainder<N / 2>(whole, width,
                                      [&](Index c, auto n) JD_INLINE_LAMBDA { span(c, c + n, Piece<T, n>{}); });
          }
        }
      });
}

template <class T>
void Differentiate(const Points<T>& points, Channels channels, Image image, Columns<const T> cotangent, Columns<T> out,
                   T* dots, T* doffset, T* dmask) {
  const Stencils<T> all = StencilsOf(points, points.neighbour, channels, image);
  Specialise<T>(image.dtype, points.rank, channels, [&](auto storage, auto rank, auto width) {
    TakeDots<T, decltype(storage), rank, width>(all, channels, cotangent, out, dots);
  });
  WithWeights(points, [&](auto rank, const auto& weights) {
    GradientsFromDots<T, rank>(points, weights, dots, doffset, dmask);
  });

  // The samples just stored include the weightless corners. That matters only if one is not finite, as its dot shows.
  const Index count = out.data ? Index{points.count} * DotsPerSample(points.rank) : 0;
  int tainted = 0;
  for (Index i = 0; i < count; ++i) tainted |= dots[i] - dots[i] != 0;
  if (tainted) Sample(points, channels, image, out);
}

}  // namespace
}  // namespace jax_deform::cpu
