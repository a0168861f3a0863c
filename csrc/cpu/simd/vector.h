// Vectors of the instruction set being compiled for. Like all inner loops, they have internal linkage, so that the
// linker cannot merge code of different instruction sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define JD_INLINE inline __attribute__((always_inline))
#define JD_INLINE_LAMBDA __attribute__((always_inline))
#define JD_UNROLL _Pragma("GCC unroll 18")
// Promises that a loop's arrays do not overlap, so that it vectorises.
#ifdef __clang__
#define JD_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define JD_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace jax_deform::cpu {
namespace {

// The build sets the width rather than this file, so that tests can run wide vectors on a CPU that lacks them.
template <class T>
constexpr int kLanes = JD_VECTOR_BYTES / sizeof(T);

#if JD_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
struct VectorOf<T, 1> {
  using type = T;
};
template <class T, int N = kLanes<T>>
using Vector = typename VectorOf<T, N>::type;

template <int N>
using Constant = std::integral_constant<int, N>;

template <class To, class From>
JD_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class To, int N, class From>
JD_INLINE Vector<To, N> Convert(From from) {
  if constexpr (N == 1) {
    return static_cast<To>(from);
  } else {
    return __builtin_convertvector(from, Vector<To, N>);
  }
}

template <int N, class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
JD_INLINE Vector<T, N> Load(const T* from) {
  Vector<T, N> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T, class V>
JD_INLINE void Store(T* to, V vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Subtracting zero, unlike adding it, changes no value, so this compiles to a plain broadcast.
template <int N, class T>
JD_INLINE Vector<T, N> Broadcast(T value) {
  return value - Vector<T, N>{};
}

// Computes a * b + c. The rounding is fused for every width of vector or for none, so a result does not depend on how
// its row was cut into vectors.
#if defined(__FMA__) || defined(__aarch64__)
JD_INLINE float Fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
JD_INLINE double Fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
template <class V>
JD_INLINE V Fma(V a, V b, V c) {
  for (size_t i = 0; i < sizeof(V) / sizeof(c[0]); ++i) c[i] = Fma(a[i], b[i], c[i]);
  return c;
}
#define JD_DEFINE_FMA(T, N, expression) \
  JD_INLINE Vector<T, N> Fma(Vector<T, N> a, Vector<T, N> b, Vector<T, N> c) { return expression; }
#ifdef __aarch64__
JD_DEFINE_FMA(float, 4, vfmaq_f32(c, a, b))
JD_DEFINE_FMA(double, 2, vfmaq_f64(c, a, b))
#else
JD_DEFINE_FMA(float, 4, _mm_fmadd_ps(a, b, c))
JD_DEFINE_FMA(double, 2, _mm_fmadd_pd(a, b, c))
JD_DEFINE_FMA(float, 8, _mm256_fmadd_ps(a, b, c))
JD_DEFINE_FMA(double, 4, _mm256_fmadd_pd(a, b, c))
#endif
#ifdef __AVX512F__
JD_DEFINE_FMA(float, 16, _mm512_fmadd_ps(a, b, c))
JD_DEFINE_FMA(double, 8, _mm512_fmadd_pd(a, b, c))
#endif
#else
template <class V>
JD_INLINE V Fma(V a, V b, V c) {
  return a * b + c;
}
#endif

// If `a` is NaN, these give `b`.
template <class V>
JD_INLINE V Min(V a, V b) {
  return a < b ? a : b;
}
template <class V>
JD_INLINE V Max(V a, V b) {
  return a > b ? a : b;
}

// For the templates above, GCC would compare and then blend, which takes two instructions.
#ifdef __AVX512F__
JD_INLINE Vector<float> Min(Vector<float> a, Vector<float> b) { return _mm512_min_ps(a, b); }
JD_INLINE Vector<float> Max(Vector<float> a, Vector<float> b) { return _mm512_max_ps(a, b); }
#elif JD_VECTOR_BYTES == 32
JD_INLINE Vector<float> Min(Vector<float> a, Vector<float> b) { return _mm256_min_ps(a, b); }
JD_INLINE Vector<float> Max(Vector<float> a, Vector<float> b) { return _mm256_max_ps(a, b); }
#endif

// Rounds values that fit an int down.
template <class V>
JD_INLINE V Floor(V value) {
  using T = std::decay_t<decltype(value[0])>;
  const V truncated = Convert<T, kLanes<T>>(Convert<int, kLanes<T>>(value));
  return truncated > value ? truncated - 1 : truncated;
}
#ifdef __AVX512F__
JD_INLINE Vector<float> Floor(Vector<float> value) { return _mm512_floor_ps(value); }
#elif JD_VECTOR_BYTES == 32
JD_INLINE Vector<float> Floor(Vector<float> value) { return _mm256_floor_ps(value); }
#endif

// Whether any bit of the vector is set.
template <class V>
JD_INLINE bool Any(V vector) {
#ifdef __AVX512F__
  if constexpr (sizeof vector == 64) return _mm512_test_epi32_mask(BitCast<__m512i>(vector), BitCast<__m512i>(vector));
#endif
#ifdef __AVX2__
  if constexpr (sizeof vector == 32) return !_mm256_testz_si256(BitCast<__m256i>(vector), BitCast<__m256i>(vector));
#endif
  uint64_t words[(sizeof vector + 7) / 8] = {}, bits = 0;
  std::memcpy(words, &vector, sizeof vector);
  for (const uint64_t word : words) bits |= word;
  return bits != 0;
}

// A finite value less itself is +0, whose bits are all zero. An inf or NaN less itself is NaN.
template <class V>
JD_INLINE bool AllFinite(V vector) {
  return !Any(vector - vector);
}

// Returns `a` if the condition holds and otherwise `b`, without a branch. This suits a condition that cannot be
// predicted.
template <class T>
JD_INLINE T* Choose(bool condition, T* a, T* b) {
  const auto first = reinterpret_cast<uintptr_t>(a), second = reinterpret_cast<uintptr_t>(b);
  return reinterpret_cast<T*>(second ^ ((first ^ second) & -uintptr_t{condition}));
}

// Like ForEachVector, for fewer than 2 * N elements. It takes at most one vector of each width.
template <int N, class Int, class Body>
JD_INLINE void ForEachRemainder(Int first, Int end, Body&& body) {
  if constexpr (N > 0) {
    if (first + N <= end) {
      body(first, Constant<N>{});
      first += N;
    }
    ForEachRemainder<N / 2>(first, end, body);
  }
}

// Calls body(first, Constant<lanes>) over [0, count): whole vectors of N, then narrower ones.
template <int N, class Int, class Body>
JD_INLINE void ForEachVector(Int count, Body&& body) {
  Int first = 0;
  for (; first + N <= count; first += N) body(first, Constant<N>{});
  if (first < count) ForEachRemainder<N / 2>(first, count, body);
}

// Within each run of four lanes: {a0 + a1, a2 + a3, b0 + b1, b2 + b3}.
template <class V, size_t... I>
JD_INLINE V AddPairs(V a, V b, std::index_sequence<I...>) {
  constexpr size_t n = sizeof...(I);
  return __builtin_shufflevector(a, b, (I / 4 * 4 + I % 2 * 2 + I / 2 % 2 * n)...) +
         __builtin_shufflevector(a, b, (I / 4 * 4 + I % 2 * 2 + I / 2 % 2 * n + 1)...);
}

template <class V, size_t... I>
JD_INLINE auto AddHalves(V v, std::index_sequence<I...>) {
  const auto sum = __builtin_shufflevector(v, v, I...) + __builtin_shufflevector(v, v, (I + sizeof...(I))...);
  if constexpr (sizeof...(I) == 4) {
    return sum;
  } else {
    return AddHalves(sum, std::make_index_sequence<sizeof...(I) / 2>{});
  }
}

// Sums the lanes of each of four vectors. Stores the four results in `sums`, or with `add` adds them to `sums`.
template <class T, int N>
JD_INLINE void SumFour(const Vector<T, N>* v, bool add, T* sums) {
  if constexpr (N >= 4) {
    constexpr std::make_index_sequence<N> lanes;
    const Vector<T, N> runs = AddPairs(AddPairs(v[0], v[1], lanes), AddPairs(v[2], v[3], lanes), lanes);
    Vector<T, 4> total;
    if constexpr (N == 4) {
      total = runs;
    } else {
      total = AddHalves(runs, std::make_index_sequence<N / 2>{});
    }
    Store(sums, add ? Load<4>(sums) + total : total);
  } else {
    JD_UNROLL
    for (int i = 0; i < 4; ++i) {
      T total;
      if constexpr (N == 2) {
        total = v[i][0] + v[i][1];
      } else {
        total = v[i];
      }
      sums[i] = add ? sums[i] + total : total;
    }
  }
}

// Calls body(Constant<value>{}), for a value from kLeast to kMost.
template <int kLeast, int kMost, class Body>
JD_INLINE auto WithConstant(int value, const Body& body) {
  if constexpr (kLeast < kMost) {
    if (value > kLeast) return WithConstant<kLeast + 1, kMost>(value, body);
  }
  return body(Constant<kLeast>{});
}

}  // namespace
}  // namespace jax_deform::cpu
