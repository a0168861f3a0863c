#include "cpu/passes/pool/loops.h"

#include "cpu/simd/convert.h"

namespace jax_deform::cpu {
namespace {

// Calls body(first channel, vectors, lanes). Several vectors at once share the work of finding each pixel.
template <class T, class Body>
JD_INLINE void ForEachRunOfVectors(int channels, const Body& body) {
  constexpr int N = kLanes<T>;
  int c = 0;
  for (; c + 4 * N <= channels; c += 4 * N) body(c, Constant<4>{}, Constant<N>{});
  if (c + 2 * N <= channels) body(c, Constant<2>{}, Constant<N>{}), c += 2 * N;
  ForEachRemainder<N>(c, channels, [&](int first, auto n) JD_INLINE_LAMBDA { body(first, Constant<1>{}, n); });
}

template <class T, class Storage>
JD_INLINE void SumStored(const Patch<T>& patch, const Storage* image, T scale, T* sums) {
  ForEachRunOfVectors<T>(patch.channels, [&](int c, auto vectors, auto n) JD_INLINE_LAMBDA {
    constexpr int kVectors = vectors;
    Vector<T, n> total[kVectors] = {};
    for (int i = 0; i < patch.rows.count; ++i) {
      if (patch.rows.weight[i] == 0) continue;
      const Storage* row = image + patch.rows.index[i] * patch.row_stride + c;
      Vector<T, n> sum[kVectors] = {};
      for (int j = 0; j < patch.columns.count; ++j) {
        if (patch.columns.weight[j] == 0) continue;
        const Storage* pixel = row + patch.columns.index[j] * patch.column_stride;
        const auto weight = Broadcast<n>(patch.columns.weight[j]);
        JD_UNROLL
        for (int v = 0; v < kVectors; ++v) sum[v] = Fma(weight, Convert<T, n>(Load<n>(pixel + v * n)), sum[v]);
      }
      JD_UNROLL
      for (int v = 0; v < kVectors; ++v) total[v] = Fma(Broadcast<n>(scale * patch.rows.weight[i]), sum[v], total[v]);
    }
    JD_UNROLL
    for (int v = 0; v < kVectors; ++v) Store(sums + c + v * n, total[v]);
  });
}

template <class T>
void Sum(const Patch<T>& patch, Dtype dtype, const void* image, T scale, T* sums) {
  WithStorage(dtype, [&](auto storage) {
    if constexpr (std::is_same_v<T, double> == std::is_same_v<decltype(storage), double>) {
      SumStored(patch, static_cast<const decltype(storage)*>(image), scale, sums);
    }
  });
}

template <class T>
void Spread(const Patch<T>& shared_patch, const T* sums, T scale, T* image) {
  const Patch<T> patch = shared_patch;  // A copy, which the stores cannot change.
  for (int i = 0; i < patch.rows.count; ++i) {
    if (patch.rows.weight[i] == 0) continue;
    T* row = image + patch.rows.index[i] * patch.row_stride;
    for (int j = 0; j < patch.columns.count; ++j) {
      if (patch.columns.weight[j] == 0) continue;
      T* pixel = row + patch.columns.index[j] * patch.column_stride;
      const T weight = scale * patch.rows.weight[i] * patch.columns.weight[j];
      ForEachVector<kLanes<T>>(patch.channels, [&](int c, auto n) JD_INLINE_LAMBDA {
        Store(pixel + c, Fma(Broadcast<n>(weight), Load<n>(sums + c), Load<n>(pixel + c)));
      });
    }
  }
}

template <class T>
T Dot(const T* a, const T* b, int count) {
  constexpr int N = kLanes<T>;
  T sum = 0;
  int c = 0;
  if (count >= N) {
    Vector<T> lanes{};
    for (; c + N <= count; c += N) lanes = Fma(Load<N>(a + c), Load<N>(b + c), lanes);
    for (int lane = 0; lane < N; ++lane) sum += lanes[lane];
  }
  for (; c < count; ++c) sum = Fma(a[c], b[c], sum);
  return sum;
}

}  // namespace

constexpr ForBothTypes<PoolLoops> JD_VECTOR_SET::kPoolLoops{{Sum<float>, Spread<float>, Dot<float>},
                                                            {Sum<double>, Spread<double>, Dot<double>}};

}  // namespace jax_deform::cpu
