#include "cpu/algorithms/pool/loops.h"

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
JD_INLINE void SumStored(const Region<T>& region, const Storage* image, T scale, T* sums) {
  ForEachRunOfVectors<T>(region.channels, [&](int c, auto vectors, auto n) JD_INLINE_LAMBDA {
    constexpr int kVectors = vectors;
    Vector<T, n> total[kVectors] = {};
    for (int i = 0; i < region.rows.count; ++i) {
      if (region.rows.weight[i] == 0) continue;
      const Storage* row = image + region.rows.index[i] * region.row_stride + c;
      Vector<T, n> sum[kVectors] = {};
      for (int j = 0; j < region.columns.count; ++j) {
        if (region.columns.weight[j] == 0) continue;
        const Storage* pixel = row + region.columns.index[j] * region.column_stride;
        const auto weight = Broadcast<n>(region.columns.weight[j]);
        JD_UNROLL
        for (int v = 0; v < kVectors; ++v) sum[v] = Fma(weight, Convert<T, n>(Load<n>(pixel + v * n)), sum[v]);
      }
      JD_UNROLL
      for (int v = 0; v < kVectors; ++v) total[v] = Fma(Broadcast<n>(scale * region.rows.weight[i]), sum[v], total[v]);
    }
    JD_UNROLL
    for (int v = 0; v < kVectors; ++v) Store(sums + c + v * n, total[v]);
  });
}

template <class T>
void Sum(const Region<T>& region, Dtype dtype, const void* image, T scale, T* sums) {
  WithStorage(dtype, [&](auto storage) {
    if constexpr (std::is_same_v<T, double> == std::is_same_v<decltype(storage), double>) {
      SumStored(region, static_cast<const decltype(storage)*>(image), scale, sums);
    }
  });
}

template <class T>
void Spread(const Region<T>& shared_region, const T* sums, T scale, T* image) {
  const Region<T> region = shared_region;  // A copy, which the stores cannot change.
  for (int i = 0; i < region.rows.count; ++i) {
    if (region.rows.weight[i] == 0) continue;
    T* row = image + region.rows.index[i] * region.row_stride;
    for (int j = 0; j < region.columns.count; ++j) {
      if (region.columns.weight[j] == 0) continue;
      T* pixel = row + region.columns.index[j] * region.column_stride;
      const T weight = scale * region.rows.weight[i] * region.columns.weight[j];
      ForEachVector<kLanes<T>>(region.channels, [&](int c, auto n) JD_INLINE_LAMBDA {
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
