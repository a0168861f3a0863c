// Two bfloat16 numbers in each float32 lane, the first in its lower half, and their dot products.
// Without AVX512-BF16 this is too slow to use, but lets the tests run on any CPU.
#pragma once

#include "cpu/simd/convert.h"

namespace jax_deform::cpu {
namespace {

constexpr int kPairs = kLanes<float>;  // in a vector
using Pairs = Vector<uint32_t, kPairs>;
using Halves = Vector<uint16_t, 2 * kPairs>;

// One step of a product, for MultiplyPanel.
struct DotStep {
  // Pairs are moved as integers, since arithmetic could change their bits.
  static JD_INLINE Pairs Spread(const float* pair) {
    return Pairs{} + Load<1>(reinterpret_cast<const uint32_t*>(pair));
  }

  static JD_INLINE Vector<float> Add(Pairs a, Vector<float> b, Vector<float> sums) {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sums, BitCast<__m512bh>(a), BitCast<__m512bh>(b));
#else
    const auto first = [](Pairs pairs) { return BitCast<Vector<float> >(pairs << 16); };
    const auto second = [](Pairs pairs) { return BitCast<Vector<float> >(pairs & 0xffff0000); };
    return Fma(first(a), first(BitCast<Pairs>(b)), Fma(second(a), second(BitCast<Pairs>(b)), sums));
#endif
  }
};

// Rounds two vectors and joins them.
JD_INLINE Halves Round(Vector<float> low, Vector<float> high) {
#ifdef __AVX512BF16__
  return BitCast<Halves>(_mm512_cvtne2ps_pbh(high, low));
#else
  Halves halves{};
  for (int i = 0; i < 2 * kPairs; ++i)
    halves[i] = static_cast<uint16_t>(Narrow(i < kPairs ? low[i] : high[i - kPairs], BFloat16{}));
  return halves;
#endif
}

template <size_t... I>
JD_INLINE Halves Zip(Halves halves, std::index_sequence<I...>) {
  return __builtin_shufflevector(halves, halves, (I / 2 + I % 2 * kPairs)...);
}

// Fewer elements than a vector has, and zeros after them.
template <int N, class Storage>
JD_INLINE Vector<float> LoadPadded(const Storage* from) {
  Vector<float> padded{};
  Store(&padded, Load<N>(from));
  return padded;
}

template <int N>
JD_INLINE void StoreFirst(float* to, Halves halves) {
  std::memcpy(to, &halves, N * sizeof(float));
}

void PairColumns(Rows<const float> from, int rows, int columns, Rows<float> to) {
  for (Index r = 0; r < rows; ++r) {
    const float* in = from.data + r * from.stride;
    float* out = to.data + r * to.stride;
    ForEachVector<kPairs>(columns / 2, [&](Index j, auto n) JD_INLINE_LAMBDA {
      if constexpr (n == kPairs) {
        Store(out + j, Round(Load<n>(in + 2 * j), Load<n>(in + 2 * j + n)));
      } else {
        StoreFirst<n>(out + j, Round(LoadPadded<2 * n>(in + 2 * j), Vector<float>{}));
      }
    });
  }
}

void PairRows(Dtype dtype, const void* from, Index stride, int rows, int columns, Rows<float> to) {
  const auto pair = [&](const auto* first) JD_INLINE_LAMBDA {
    for (Index r = 0; r < rows; r += 2, first += 2 * stride) {
      float* out = to.data + r / 2 * to.stride;
      ForEachVector<kPairs>(columns, [&](Index j, auto n) JD_INLINE_LAMBDA {
        const Vector<float> second = r + 1 < rows ? LoadPadded<n>(first + stride + j) : Vector<float>{};
        StoreFirst<n>(out + j, Zip(Round(LoadPadded<n>(first + j), second), std::make_index_sequence<2 * kPairs>{}));
      });
    }
  };
  dtype == Dtype::kBFloat16 ? pair(static_cast<const BFloat16*>(from)) : pair(static_cast<const float*>(from));
}

}  // namespace
}  // namespace jax_deform::cpu
