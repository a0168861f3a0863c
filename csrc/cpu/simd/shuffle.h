// Loads and stores for loops whose vectors run across samples. In memory, one sample's numbers lie together. These
// functions turn them into one vector for each number, and back.
#pragma once

#include "cpu/runtime/rows.h"
#include "cpu/simd/convert.h"

namespace jax_deform::cpu {
namespace {

// Within each run of four lanes, interleaves the lower or upper halves of `a` and `b`, in units of kUnit lanes.
template <int kUnit, int kHalf, class V, size_t... I>
JD_INLINE V Interleave(V a, V b, std::index_sequence<I...>) {
  return __builtin_shufflevector(
      a, b, (I / 4 * 4 + 2 * kHalf + I % 4 / (2 * kUnit) + I % kUnit + I / kUnit % 2 * sizeof...(I))...);
}

// Joins the runs of four elements that start at address(lane), address(lane + 4), and so on.
template <class Address, size_t... I>
JD_INLINE auto LoadFours(const Address& address, int lane, std::index_sequence<I...>) {
  constexpr int n = sizeof...(I);
  if constexpr (n == 4) {
    return Load<4>(address(lane));
#ifdef __AVX512F__  // GCC would join two halves, which takes more instructions than inserting from memory.
  } else if constexpr (n == 16) {
    const auto first =
        _mm512_insertf32x4(_mm512_castps128_ps512(Load<4>(address(lane))), Load<4>(address(lane + 4)), 1);
    return _mm512_insertf32x4(_mm512_insertf32x4(first, Load<4>(address(lane + 8)), 2), Load<4>(address(lane + 12)), 3);
#endif
  } else {
    constexpr std::make_index_sequence<n / 2> half;
    return __builtin_shufflevector(LoadFours(address, lane, half), LoadFours(address, lane + n / 2, half), I...);
  }
}

// Lane i of columns[j] becomes address(i)[j], for each j below 4.
template <class T, class Address>
JD_INLINE void LoadColumns(const Address& address, Vector<T>* columns) {
  if constexpr (kLanes<T> == 2) {
    for (int j = 0; j < 4; ++j) columns[j] = Vector<T>{address(0)[j], address(1)[j]};
  } else {
    constexpr std::make_index_sequence<kLanes<T>> lanes;
    const auto row = [&](int i) JD_INLINE_LAMBDA -> Vector<T> { return LoadFours(address, i, lanes); };
    const Vector<T> a = Interleave<1, 0>(row(0), row(1), lanes), b = Interleave<1, 0>(row(2), row(3), lanes);
    const Vector<T> c = Interleave<1, 1>(row(0), row(1), lanes), d = Interleave<1, 1>(row(2), row(3), lanes);
    columns[0] = Interleave<2, 0>(a, b, lanes), columns[1] = Interleave<2, 1>(a, b, lanes);
    columns[2] = Interleave<2, 0>(c, d, lanes), columns[3] = Interleave<2, 1>(c, d, lanes);
  }
}

// Within each run of four lanes, the even or the odd lanes of `a` and then those of `b`.
template <int kSide, class V, size_t... I>
JD_INLINE V EveryOther(V a, V b, std::index_sequence<I...>) {
  return __builtin_shufflevector(a, b, (I / 4 * 4 + I % 2 * 2 + I / 2 % 2 * sizeof...(I) + kSide)...);
}

// When three consecutive vectors hold triples, the j-th numbers of the triples all lie in different lanes, because
// three does not divide the number of lanes. So those numbers can be blended into one vector, and a single shuffle then
// puts them in order. This function gives the triple whose j-th number lies in `lane`.
constexpr size_t TripleAt(size_t lane, size_t j, size_t lanes) {
  return lane % 3 == j ? lane / 3 : TripleAt(lane + lanes, j, lanes);
}

// Lane i of the result is that of v[source(i)], out of three vectors.
template <class Source, class V, size_t... I>
JD_INLINE V Blend(const V* v, Source source, std::index_sequence<I...>) {
  constexpr size_t n = sizeof...(I);
  return __builtin_shufflevector(__builtin_shufflevector(v[0], v[1], (source(I) == 1 ? I + n : I)...), v[2],
                                 (source(I) == 2 ? I + n : I)...);
}

// Lane i of the result is from[i * kCount + j].
template <int kCount, int j, class T, size_t... I>
JD_INLINE Vector<T> LoadEvery(const T* from, std::index_sequence<I...> lanes) {
  constexpr int N = kLanes<T>;
  if constexpr (kCount == 3) {
    const Vector<T> stored[] = {Load<N>(from), Load<N>(from + N), Load<N>(from + 2 * N)};
    const Vector<T> blend = Blend(stored, [](size_t lane) { return (3 * TripleAt(lane, j, N) + j) / N; }, lanes);
    return __builtin_shufflevector(blend, blend, (3 * I + j) % N...);
  } else if constexpr (kCount == 2 && N == 8 && sizeof(T) == 4) {  // AVX2 is slow to shuffle across its two halves.
    const auto address = [&](int lane) JD_INLINE_LAMBDA { return from + 2 * lane; };
    return EveryOther<j>(LoadFours(address, 0, lanes), LoadFours(address, 2, lanes), lanes);
  } else {
    return __builtin_shufflevector(Load<N>(from), Load<N>(from + (kCount - 1) * N), (I * kCount + j)...);
  }
}

// Lane i of vectors[j] becomes from[i * kCount + j]. kCount is at most 3.
template <int kCount, int j = 0, class T>
JD_INLINE void LoadInterleaved(const T* from, Vector<T>* vectors) {
  vectors[j] = LoadEvery<kCount, j>(from, std::make_index_sequence<kLanes<T>>{});
  if constexpr (j + 1 < kCount) LoadInterleaved<kCount, j + 1>(from, vectors);
}

// The k-th of the vectors that StoreInterleaved stores.
template <int kCount, int k, class V, size_t... I>
JD_INLINE V Joined(const V* v, std::index_sequence<I...> lanes) {
  constexpr size_t n = sizeof...(I);
  if constexpr (kCount == 3) {
    const V moved[] = {__builtin_shufflevector(v[0], v[0], TripleAt(I, 0, n)...),
                       __builtin_shufflevector(v[1], v[1], TripleAt(I, 1, n)...),
                       __builtin_shufflevector(v[2], v[2], TripleAt(I, 2, n)...)};
    return Blend(moved, [](size_t lane) { return (k * n + lane) % 3; }, lanes);
  } else {
    return __builtin_shufflevector(v[0], v[kCount - 1], ((k * n + I) % kCount * n + (k * n + I) / kCount)...);
  }
}

template <int kCount, int k = 0, class T>
JD_INLINE void StoreInterleaved(const Vector<T>* vectors, T* to) {
  Store(to + k * kLanes<T>, Joined<kCount, k>(vectors, std::make_index_sequence<kLanes<T>>{}));
  if constexpr (k + 1 < kCount) StoreInterleaved<kCount, k + 1>(vectors, to);
}

template <class Address, size_t... I>
JD_INLINE Vector<float> LoadSingles(const Address& address, std::index_sequence<I...>) {
  return Vector<float>{Load<1>(address(I))...};
}

// Two adjacent floats are loaded as one double. The lanes are ordered so that EveryOther stays within runs of four
// lanes.
template <class Address, size_t... I>
JD_INLINE Vector<float> LoadPairs(const Address& address, int lane, std::index_sequence<I...>) {
  const auto pair = [&](int i) JD_INLINE_LAMBDA { return BitCast<double>(Load<2>(address(lane + i / 2 * 4 + i % 2))); };
#ifdef __AVX512F__  // A masked broadcast from memory is one instruction, and half as many as GCC would choose.
  Vector<double> pairs = Broadcast<8>(pair(0));
  ((pairs = I ? _mm512_mask_broadcastsd_pd(pairs, 1 << I, _mm_set_sd(pair(I))) : pairs), ...);
  return BitCast<Vector<float>>(pairs);
#else
  return BitCast<Vector<float>>(Vector<double>{pair(I)...});
#endif
}

// Lane i of vectors[j] gets the j-th word of four bytes from `from + starts[i]` on, for each j below kLength.
template <int kLength, class Storage>
JD_INLINE void GatherWords(const Storage* from, const int* starts, Vector<float>* vectors) {
  constexpr std::make_index_sequence<kLanes<float>> lanes;
  constexpr std::make_index_sequence<kLanes<double>> pairs;
  const auto gather = [&](int first, auto length) JD_INLINE_LAMBDA {
    const auto address = [&](int lane)
                             JD_INLINE_LAMBDA { return reinterpret_cast<const float*>(from + starts[lane]) + first; };
    if constexpr (length == 4) {
      LoadColumns<float>(address, vectors + first);
    } else if constexpr (length == 2) {
      const Vector<float> a = LoadPairs(address, 0, pairs), b = LoadPairs(address, 2, pairs);
      vectors[first] = EveryOther<0>(a, b, lanes), vectors[first + 1] = EveryOther<1>(a, b, lanes);
    } else {
      vectors[first] = LoadSingles(address, lanes);
    }
  };
  JD_UNROLL
  for (int first = 0; first + 4 <= kLength; first += 4) gather(first, Constant<4>{});
  if constexpr (kLength & 2) gather(kLength / 4 * 4, Constant<2>{});
  if constexpr (kLength & 1) gather(kLength - 1, Constant<1>{});
}

// Lane i of vectors[j] becomes from[starts[i] + j], for each j below kLength.
template <int kLength, class Storage>
JD_INLINE void GatherRuns(const Storage* from, const int* starts, Vector<float>* vectors) {
  constexpr int N = kLanes<float>;
  if constexpr (std::is_same_v<Storage, float>) {
    GatherWords<kLength>(from, starts, vectors);
  } else {  // Half-precision values move two to a word.
    Vector<float> words[kLength / 2 + 1] = {};
    GatherWords<kLength / 2>(from, starts, words);
    JD_UNROLL
    for (int i = 0; i < kLength; ++i) {
      auto halves =
          Convert<uint16_t, N>(BitCast<Vector<uint32_t, N>>(words[i < kLength / 2 * 2 ? i / 2 : 0]) >> i % 2 * 16);
      for (int lane = 0; i == kLength / 2 * 2 && lane < N; ++lane)
        halves[lane] = static_cast<uint16_t>(from[starts[lane] + i]);
      vectors[i] = Load<N>(reinterpret_cast<const Storage*>(&halves));
    }
  }
}

}  // namespace
}  // namespace jax_deform::cpu
