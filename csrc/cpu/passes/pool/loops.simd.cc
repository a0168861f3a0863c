#include "cpu/passes/pool/loops.h"

#include "cpu/simd/convert.h"

namespace jax_deform::cpu {
namespace {

template <class T, class Storage>
void SumStored(const Patch<T> patch, const Storage* image, T scale, T* sums) {
  ForEachVector<kLanes<T>>(patch.channels, [&](int c, auto n) JD_INLINE_LAMBDA { Store(sums + c, Vector<T, n>{}); });
  for (int i = 0; i < patch.rows.count; ++i) {
    if (patch.rows.weight[i] == 0) continue;
    const Storage* row = image + patch.rows.index[i] * patch.row_stride;
    const T row_weight = scale * patch.rows.weight[i];
    ForEachVector<kLanes<T>>(patch.channels, [&](int c, auto n) JD_INLINE_LAMBDA {
      Vector<T, n> sum{};
      for (int j = 0; j < patch.columns.count; ++j) {
        if (patch.columns.weight[j] == 0) continue;
        const auto pixel = Convert<T, n>(Load<n>(row + patch.columns.index[j] * patch.column_stride + c));
        sum = Fma(Broadcast<n>(patch.columns.weight[j]), pixel, sum);
      }
      Store(sums + c, Fma(Broadcast<n>(row_weight), sum, Load<n>(sums + c)));
    });
  }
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
