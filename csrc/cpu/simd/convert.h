// Reading and writing the four dtypes as vectors of the type of sums.
#pragma once

#include "cpu/simd/routines.h"
#include "cpu/simd/vector.h"

namespace jax_deform::cpu {
namespace {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr int32_t kExponentGap = (127 - 15) << 23;  // between the biases of float32 and float16

// Loads up to 16 bytes, and pads them with zeros. It copies in powers of two, because GCC sends any other memcpy
// through the stack.
template <int kBytes>
JD_INLINE Vector<uint64_t, 2> LoadBytes(const void* from) {
  const auto word = [&](int first, auto type) JD_INLINE_LAMBDA -> uint64_t {
    return Load<1>(reinterpret_cast<const decltype(type)*>(static_cast<const char*>(from) + first));
  };
  if constexpr (kBytes == 2) return Vector<uint64_t, 2>{word(0, uint16_t{}), 0};
  if constexpr (kBytes == 4) return BitCast<Vector<uint64_t, 2>>(Vector<uint32_t, 4>{uint32_t(word(0, uint32_t{}))});
  if constexpr (kBytes == 8) return Vector<uint64_t, 2>{word(0, uint64_t{}), 0};
  if constexpr (kBytes == 16) return Load<2>(static_cast<const uint64_t*>(from));
  if constexpr (kBytes == 6 || kBytes == 12) {
    using Element = std::conditional_t<kBytes == 6, uint16_t, uint32_t>;
    auto elements = BitCast<Vector<Element, 16 / sizeof(Element)>>(LoadBytes<kBytes / 3 * 2>(from));
    elements[2] = Load<1>(static_cast<const Element*>(from) + 2);
    return BitCast<Vector<uint64_t, 2>>(elements);
  }
}

template <int N>
JD_INLINE Vector<int32_t, N> LoadBits(const void* from) {
  return Convert<int32_t, N>(Load<N>(static_cast<const uint16_t*>(from)));
}

template <int N>
JD_INLINE Vector<float, N> Load(const BFloat16* from) {
  // GCC widens in two halves unless it is given the instruction.
#ifdef __AVX512F__
  if constexpr (N == 16)
    return BitCast<__m512>(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)), 16));
#endif
#ifdef __AVX2__
  if constexpr (N == 8)
    return BitCast<__m256>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)), 16));
#endif
  return BitCast<Vector<float, N>>(BitCast<Vector<uint32_t, N>>(LoadBits<N>(from)) << 16);
}

template <int N>
JD_INLINE Vector<float, N> Load(const Float16* from) {
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#endif
#ifdef __F16C__
  if constexpr (N == 8) return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  if constexpr (N <= 4) {
    const auto values = _mm_cvtph_ps(BitCast<__m128i>(LoadBytes<2 * N>(from)));
    return Load<N>(reinterpret_cast<const float*>(&values));
  }
#endif
  using Bits = Vector<int32_t, N>;
  const Bits bits = LoadBits<N>(from), magnitude = bits & 0x7fff;
  const Bits normal = (magnitude << 13) + kExponentGap;
  const Bits subnormal = BitCast<Bits>(Convert<float, N>(magnitude) * 0x1p-24f);
  const auto value = BitCast<Vector<float, N>>(magnitude < 0x0400    ? subnormal
                                               : magnitude >= 0x7c00 ? normal + kExponentGap
                                                                     : normal);
  return bits > 0x7fff ? -value : value;
}

// One to four elements, as a vector of four whose other lanes are zero.
template <int N, class Storage>
JD_INLINE Vector<float, 4> LoadFew(const Storage* from) {
  const auto bytes = LoadBytes<N * sizeof(Storage)>(from);
  if constexpr (std::is_same_v<Storage, BFloat16>) {
    const auto halves = BitCast<Vector<uint16_t, 8>>(bytes);
    return BitCast<Vector<float, 4>>(__builtin_shufflevector(decltype(halves){}, halves, 0, 8, 1, 9, 2, 10, 3, 11));
  } else if constexpr (std::is_same_v<Storage, Float16>) {
#ifdef __F16C__
    return _mm_cvtph_ps(BitCast<__m128i>(bytes));
#else
    return Load<4>(reinterpret_cast<const Float16*>(&bytes));
#endif
  } else {
    return BitCast<Vector<float, 4>>(bytes);
  }
}

template <int N>
JD_INLINE void StoreFew(float* to, Vector<float, 4> values) {
  if constexpr (N == 4) return Store(to, values);
  if constexpr (N >= 2) Store(to, BitCast<Vector<double, 2>>(values)[0]);
  if constexpr (N % 2 == 1) to[N - 1] = values[N - 1];
}

// The two forms of Narrow round to the nearest value, with ties to even.
JD_INLINE BFloat16 Narrow(float value, BFloat16) {
  const auto bits = BitCast<uint32_t>(value);
  return static_cast<BFloat16>(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

JD_INLINE Float16 Narrow(float value, Float16) {
#ifdef __F16C__
  return static_cast<Float16>(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const uint32_t bits = BitCast<uint32_t>(value), magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - kExponentGap + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats just above 0.5 are as far apart as float16's subnormals are, so adding 0.5 does the rounding.
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - BitCast<uint32_t>(0.5f);
  const uint32_t finite = magnitude < BitCast<uint32_t>(0x1p-14f) ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return static_cast<Float16>((bits >> 16 & 0x8000) | (value != value ? 0x7e00 : finite));
#endif
}

template <class Storage, class T>
JD_INLINE void WriteAs(const T* from, Index count, Storage* to) {
  Index i = 0;
#ifdef __F16C__
  if constexpr (std::is_same_v<Storage, Float16>) {
    for (; i + 8 <= count; i += 8) {
      const __m256 values = Convert<float, 8>(Load<8>(from + i));
      Store(to + i, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  for (; i < count; ++i) {
    if constexpr (std::is_floating_point_v<Storage>) {
      to[i] = static_cast<Storage>(from[i]);
    } else {
      to[i] = Narrow(static_cast<float>(from[i]), Storage{});
    }
  }
}

// Calls `body` with a value of the type that stores `dtype`.
template <class Body>
JD_INLINE void WithStorage(Dtype dtype, Body&& body) {
  if (dtype == Dtype::kFloat32) body(float{});
  if (dtype == Dtype::kFloat64) body(double{});
  if (dtype == Dtype::kBFloat16) body(BFloat16{});
  if (dtype == Dtype::kFloat16) body(Float16{});
}

// Calls body(row, first element, lanes). Short rows are taken a few at a time with the inner loop running down them,
// since choosing the vectors for each row would cost more than moving them.
template <int N, class Body>
JD_INLINE void ForEachVectorOfRows(Index rows, Index width, const Body& body) {
  const Index at_once = width > 8 * N ? 1 : 8;
  for (Index first = 0; first < rows; first += at_once) {
    const Index end = Min(first + at_once, rows);
    if (end - first == 1) {
      ForEachVector<N>(width, [&](Index i, auto n) JD_INLINE_LAMBDA { body(first, i, n); });
    } else {
      ForEachVector<N>(width, [&](Index i, auto n) JD_INLINE_LAMBDA {
        for (Index row = first; row < end; ++row) body(row, i, n);
      });
    }
  }
}

template <class T>
void ReadRows(Dtype dtype, const void* from, Index stride, Index rows, Index width, Rows<T> to) {
  if (stride == width && to.stride == width) width *= rows, rows = 1;
  WithStorage(dtype, [&](auto storage) {
    const auto* const values = static_cast<const decltype(storage)*>(from);
    ForEachVectorOfRows<kLanes<T>>(rows, width, [=](Index row, Index i, auto n) JD_INLINE_LAMBDA {
      Store(to.data + row * to.stride + i, Convert<T, n>(Load<n>(values + row * stride + i)));
    });
  });
}

template <class T>
void WriteRows(Rows<const T> from, Index rows, Index width, Dtype dtype, void* to, Index stride) {
  if (dtype == kDtypeOf<T>)
    return ReadRows<T>(dtype, from.data, from.stride, rows, width, {static_cast<T*>(to), stride});
  if (stride == width && from.stride == width) width *= rows, rows = 1;
  WithStorage(dtype, [&](auto storage) {
    for (Index row = 0; row < rows; ++row)
      WriteAs(from.data + row * from.stride, width, static_cast<decltype(storage)*>(to) + row * stride);
  });
}

// Scaling turns a value that is too large into inf. Subtracting the scaled value from itself then gives NaN for such a
// value, and +0, whose bits are all zero, for any other.
template <class T>
bool AreModerate(Rows<const T> values, Index rows, Index width) {
  constexpr int N = kLanes<T>;
  using Bits = Vector<int, kLanes<float>>;
  if (values.stride == width) width *= rows, rows = 1;
  constexpr T kScale = sizeof(T) == 4 ? 0x1p78 : 0x1p526;
  const auto zero_or_nan = [](auto value) JD_INLINE_LAMBDA { return value * kScale - value * kScale; };
  Bits bits{};
  bool moderate = true;
  for (Index row = 0; row < rows; ++row) {
    const T* const first = values.data + row * values.stride;
    const auto add = [&](Index i) JD_INLINE_LAMBDA { bits |= BitCast<Bits>(zero_or_nan(Load<N>(first + i))); };
    for (Index i = 0; i + N < width; i += N) add(i);
    if (width >= N) add(width - N);
    for (Index i = 0; width < N && i < width; ++i) moderate &= zero_or_nan(first[i]) == 0;
  }
  return moderate && !Any(bits);
}

template <class T>
void Read(Dtype dtype, const void* from, Index count, T* to) {
  ReadRows<T>(dtype, from, 0, 1, count, {to, 0});
}

template <class T>
void Write(const T* from, Index count, Dtype dtype, void* to) {
  WriteRows<T>({from, 0}, 1, count, dtype, to, 0);
}

}  // namespace
}  // namespace jax_deform::cpu
