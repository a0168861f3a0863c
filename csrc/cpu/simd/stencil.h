// The corners of located samples, as the loops over channels take them.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/sampling_routines.h"

namespace jax_deform::cpu {
namespace {

// A range of pixels, numbered from its first. Any other pixel, and kOutside, gets a number of `count` or more.
struct Band {
  unsigned first, count;

  JD_INLINE unsigned Number(int pixel) const { return pixel - first; }
};

// Turns pixel numbers into addresses. Doing so here, in vectors, leaves the later loops no branch to mispredict.
// outside(s) is the address for a corner that is not in the band.
template <class Outside>
JD_INLINE void FindAddresses(const int* pixel, Index count, Band band, const void* first_pixel, uint32_t pixel_bytes,
                             uintptr_t* address, Outside&& outside) {
  JD_INDEPENDENT
  for (Index s = 0; s < count; ++s) {
    const unsigned number = band.Number(pixel[s]);
    const uintptr_t inside = reinterpret_cast<uintptr_t>(first_pixel) + uintptr_t{number} * pixel_bytes;
    address[s] = number < band.count ? inside : outside(s);
  }
}

template <class T>
struct Stencils {
  Rows<const uintptr_t> address;  // [corner]
  Rows<const T> weight;           // [corner]
  Index count;
};

// One sample's corners: where each one's channels start, and its weight.
template <class T, class Storage, int kCorners>
struct Stencil {
  Storage* values[kCorners];
  T weights[kCorners];

  JD_INLINE Stencil(const Stencils<T>& all, Index s) {
    JD_UNROLL
    for (int j = 0; j < kCorners; ++j) {
      values[j] = reinterpret_cast<Storage*>(all.address.data[j * all.address.stride + s]);
      weights[j] = all.weight.data[j * all.weight.stride + s];
    }
  }

  template <class Piece>
  JD_INLINE void Read(Piece, Index channel, typename Piece::Values* corners) const {
    JD_UNROLL
    for (int j = 0; j < kCorners; ++j) corners[j] = Piece::Read(values[j] + channel);
  }

  template <class V>
  JD_INLINE V Blend(const V* corners) const {
    constexpr int N = sizeof(V) / sizeof(T);
    V sum{};  // Starting from +0, a term of zero leaves no trace, not even in the sign of a zero.
    JD_UNROLL
    for (int j = 0; j < kCorners; ++j) sum = Fma(Broadcast<N>(weights[j]), corners[j], sum);
    return sum;
  }
};

// N consecutive channels as one vector. Fewer than four in float32 are padded to the four lanes that every CPU has.
template <class T, int N>
struct Piece {
  static constexpr bool kPadded = std::is_same_v<T, float> && N <= kFewChannels;
  static constexpr int kWidth = N, kHeld = kPadded ? 4 : N;
  using Values = Vector<T, kHeld>;

  template <class Storage>
  static JD_INLINE Values Read(const Storage* from) {
    if constexpr (kPadded) {
      return LoadFew<N>(from);
    } else {
      return Load<N>(from);
    }
  }

  static JD_INLINE void Write(T* to, Values values) {
    if constexpr (kPadded) {
      StoreFew<N>(to, values);
    } else {
      Store(to, values);
    }
  }
};

// The piece that a group of a width known at compile time is cut into.
template <class T, int kWidth>
using PieceOf = Piece<T, (kWidth < kLanes<T> ? kWidth : kLanes<T>)>;

// Narrow groups spend much of a sample's time on loop control, so their common widths are compiled in. 0 is any width.
// Each costs build time, so half precision has them only in two dimensions.
template <class Storage, int kRank, class Body>
JD_INLINE void WithWidth(int width, Body&& body) {
  constexpr bool kCommon = kRank == 2 && !std::is_same_v<Storage, double>;
  if constexpr (kCommon || std::is_same_v<Storage, float>) {
    if (width == 1) return body(Constant<1>{});
    if (width == 2) return body(Constant<2>{});
    if (width == 3) return body(Constant<3>{});
    if (width == 4) return body(Constant<4>{});
  }
  if constexpr (kCommon) {
    if (width == 8) return body(Constant<8>{});
    if (width == 16) return body(Constant<16>{});
    if (width == 32) return body(Constant<32>{});
  }
  body(Constant<0>{});
}

// Calls body(first sample, taps, pixel, first channel) for the groups within the channels [begin, end) of each pixel.
template <int kWidth, class Body>
JD_INLINE void ForEachGroup(Index samples, Channels channels, Index begin, Index end, Body&& body) {
  if constexpr (kWidth > 0 && kWidth <= kFewChannels) {
    if (channels.points() == 1) {  // as in resampling an image
      for (Index s = 0; s < samples; ++s) body(s, Constant<1>{}, s, 0);
      return;
    }
  }
  const Index width = kWidth ? kWidth : channels.width(), taps = channels.taps, points = channels.points();
  for (Index first = begin / width * taps, pixel = 0; first < samples; first += points, ++pixel) {
    for (Index s = first, channel = begin; channel < end; s += taps, channel += width) body(s, taps, pixel, channel);
  }
}

template <class T>
JD_INLINE T* ColumnAt(const Columns<T>& columns, Index pixel, Index tap, Index channel) {
  return columns.data + pixel * columns.pixel_stride + tap * columns.tap_stride + channel;
}

}  // namespace
}  // namespace jax_deform::cpu
