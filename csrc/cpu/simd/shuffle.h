// Loads and stores that turn samples' numbers, which lie together, into one vector for each number, and back.
#pragma once

#include "cpu/runtime/rows.h"
#include "cpu/simd/vector.h"

namespace jax_deform::cpu {
namespace {

// Within each run of four lanes, interleaves the lower or upper halves of `a` and `b`, in units of kUnit lanes.
template <int kUnit, int kHalf, class V, size_t... I>
JD_INLINE V Interleave(V a, V b, std::index_sequence<I...>) {
  return __builtin_shufflevector(
      a, b, (I / 4 * 4 + 2 * kHalf + I % 4 / (2 * kUnit) + I % kUnit + I / kUnit % 2 * sizeof...(I))...);
}

// Runs of four elements, `stride` apart.
template <class T, size_t... I>
JD_INLINE auto LoadRuns(const T* from, Index stride, std::index_sequence<I...>) {
  constexpr int n = sizeof...(I);
  if constexpr (n == 4) {
    return Load<4>(from);
  } else {
    constexpr std::make_index_sequence<n / 2> half;
    return __builtin_shufflevector(LoadRuns(from, stride, half), LoadRuns(from + n / 8 * stride, stride, half), I...);
  }
}

// Lane i of columns[j] becomes from[i * stride + j], for j below 4.
template <class T>
JD_INLINE void LoadColumns(const T* from, Index stride, Vector<T>* columns) {
  if constexpr (kLanes<T> == 2) {
    for (int j = 0; j < 4; ++j) columns[j] = Vector<T>{from[j], from[stride + j]};
  } else {
    constexpr std::make_index_sequence<kLanes<T>> lanes;
    const auto row = [&](int i) JD_INLINE_LAMBDA { return LoadRuns(from + i * stride, 4 * stride, lanes); };
    const Vector<T> a = Interleave<1, 0>(row(0), row(1), lanes), b = Interleave<1, 0>(row(2), row(3), lanes);
    const Vector<T> c = Interleave<1, 1>(row(0), row(1), lanes), d = Interleave<1, 1>(row(2), row(3), lanes);
    columns[0] = Interleave<2, 0>(a, b, lanes), columns[1] = Interleave<2, 1>(a, b, lanes);
    columns[2] = Interleave<2, 0>(c, d, lanes), columns[3] = Interleave<2, 1>(c, d, lanes);
  }
}

// Lane i of the result is element kMap(i) of two or three vectors laid end to end.
template <int kCount, size_t (*kMap)(size_t), class V, size_t... I>
JD_INLINE V Pick(const V* v, std::index_sequence<I...>) {
  constexpr size_t n = sizeof...(I);
  const V of_two = __builtin_shufflevector(v[0], v[1], (kMap(I) < 2 * n ? kMap(I) : 0)...);
  return __builtin_shufflevector(of_two, v[kCount - 1], (kMap(I) < 2 * n ? I : kMap(I) - n)...);
}

template <int kCount, int kVector>
constexpr size_t Separated(size_t lane) {
  return lane * kCount + kVector;
}

template <int kCount, int kVector>
constexpr size_t Joined(size_t lane) {
  const size_t element = kVector * kLanes<float> + lane;
  return element % kCount * kLanes<float> + element / kCount;
}

// Lane i of vectors[j] becomes from[i * kCount + j], for a kCount of 2 or 3.
template <int kCount>
JD_INLINE void LoadInterleaved(const float* from, Vector<float>* vectors) {
  constexpr int N = kLanes<float>;
  constexpr std::make_index_sequence<N> lanes;
  const Vector<float> stored[] = {Load<N>(from), Load<N>(from + N), Load<N>(from + (kCount - 1) * N)};
  vectors[0] = Pick<kCount, Separated<kCount, 0>>(stored, lanes);
  vectors[1] = Pick<kCount, Separated<kCount, 1>>(stored, lanes);
  if constexpr (kCount == 3) vectors[2] = Pick<kCount, Separated<kCount, 2>>(stored, lanes);
}

template <int kCount>
JD_INLINE void StoreInterleaved(const Vector<float>* vectors, float* to) {
  constexpr int N = kLanes<float>;
  constexpr std::make_index_sequence<N> lanes;
  Store(to, Pick<kCount, Joined<kCount, 0>>(vectors, lanes));
  Store(to + N, Pick<kCount, Joined<kCount, 1>>(vectors, lanes));
  if constexpr (kCount == 3) Store(to + 2 * N, Pick<kCount, Joined<kCount, 2>>(vectors, lanes));
}

// Two adjacent floats, which move as one double does.
JD_INLINE double LoadPair(const float* from) { return BitCast<double>(Load<2>(from)); }

template <int kSide, size_t... I>
JD_INLINE Vector<float> EveryOther(Vector<float> a, Vector<float> b, std::index_sequence<I...>) {
  return __builtin_shufflevector(a, b, (I / 4 * 4 + I % 2 * 2 + I / 2 % 2 * sizeof...(I) + kSide)...);
}

template <size_t... I>
JD_INLINE Vector<float> LoadPairs(const float* from, const int* index, std::index_sequence<I...>) {
  return BitCast<Vector<float>>(Vector<double>{LoadPair(from + index[I / 2 * 4 + I % 2])...});
}

// Lane i of pair[j] becomes from[index[i] + j]. Pairs are loaded so that no shuffle leaves its run of four lanes.
JD_INLINE void GatherPairs(const float* from, const int* index, Vector<float>* pair) {
  constexpr std::make_index_sequence<kLanes<float>> lanes;
  constexpr std::make_index_sequence<kLanes<double>> pairs;
  const Vector<float> a = LoadPairs(from, index, pairs), b = LoadPairs(from, index + 2, pairs);
  pair[0] = EveryOther<0>(a, b, lanes), pair[1] = EveryOther<1>(a, b, lanes);
}

}  // namespace
}  // namespace jax_deform::cpu
