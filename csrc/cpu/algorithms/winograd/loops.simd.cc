#include "cpu/algorithms/winograd/loops.h"

#include "cpu/simd/convert.h"

namespace jax_deform::cpu {
namespace {

constexpr int N = kLanes<float>;
using V = Vector<float>;
using Bits = Vector<int32_t>;

// Along each axis the points are 0, +a, -a, +b, -b and infinity. These round less than the textbook's 1 and 2.
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
// Lagrange's denominators, inverted.
constexpr float kAtZero = 1 / (kAA * kBB), kAtA = 1 / (2 * kAA * (kAA - kBB)), kAtB = 1 / (2 * kBB * (kBB - kAA));

JD_INLINE V Plus(V sum, float factor, V term) { return Fma(Broadcast<N>(factor), term, sum); }

// The transforms along one axis.
JD_INLINE void Inputs(const V (&d)[6], V (&t)[6]) {
  const V even_a = Plus(d[4], -kBB, d[2]), odd_a = Plus(d[3], -kBB, d[1]);
  const V even_b = Plus(d[4], -kAA, d[2]), odd_b = Plus(d[3], -kAA, d[1]);
  t[0] = Plus(Plus(d[4], -kAA - kBB, d[2]), kAA * kBB, d[0]);
  t[1] = Plus(even_a, kA, odd_a), t[2] = Plus(even_a, -kA, odd_a);
  t[3] = Plus(even_b, kB, odd_b), t[4] = Plus(even_b, -kB, odd_b);
  t[5] = Plus(Plus(d[5], -kAA - kBB, d[3]), kAA * kBB, d[1]);
}

JD_INLINE void Taps(const V (&g)[3], V (&t)[6]) {
  const V even_a = kAtA * Plus(g[0], kAA, g[2]), even_b = kAtB * Plus(g[0], kBB, g[2]);
  t[0] = kAtZero * g[0];
  t[1] = Plus(even_a, kAtA * kA, g[1]), t[2] = Plus(even_a, -kAtA * kA, g[1]);
  t[3] = Plus(even_b, kAtB * kB, g[1]), t[4] = Plus(even_b, -kAtB * kB, g[1]);
  t[5] = g[2];
}

JD_INLINE void Outputs(const V (&m)[6], V (&y)[4]) {
  const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = m[0] + even_a + even_b;
  y[1] = Plus(kA * odd_a, kB, odd_b);
  y[2] = Plus(kAA * even_a, kBB, even_b);
  y[3] = Plus(Plus(m[5], kA * kAA, odd_a), kB * kBB, odd_b);
}

JD_INLINE void OutputsAdjoint(const V (&y)[4], V (&m)[6]) {
  const V even_a = Plus(y[0], kAA, y[2]), odd_a = Plus(y[1], kAA, y[3]);
  const V even_b = Plus(y[0], kBB, y[2]), odd_b = Plus(y[1], kBB, y[3]);
  m[0] = y[0];
  m[1] = Plus(even_a, kA, odd_a), m[2] = Plus(even_a, -kA, odd_a);
  m[3] = Plus(even_b, kB, odd_b), m[4] = Plus(even_b, -kB, odd_b);
  m[5] = y[3];
}

JD_INLINE void TapsAdjoint(const V (&t)[6], V (&g)[3]) {
  const V even_a = kAtA * (t[1] + t[2]), even_b = kAtB * (t[3] + t[4]);
  g[0] = Plus(even_a + even_b, kAtZero, t[0]);
  g[1] = Plus(kAtA * kA * (t[1] - t[2]), kAtB * kB, t[3] - t[4]);
  g[2] = Plus(Plus(t[5], kAA, even_a), kBB, even_b);
}

// Applies a transform along one axis to the rows of a square, and then to its columns. Elements are numbered row by
// row.
template <int kFrom, int kTo, void (*kAlongAxis)(const V (&)[kFrom], V (&)[kTo]), class Read, class Write>
JD_INLINE void Transform(const Read& read, const Write& write) {
  V rows[kFrom][kTo];
  JD_UNROLL
  for (int i = 0; i < kFrom; ++i) {
    V row[kFrom];
    JD_UNROLL
    for (int j = 0; j < kFrom; ++j) row[j] = read(i * kFrom + j);
    kAlongAxis(row, rows[i]);
  }
  JD_UNROLL
  for (int j = 0; j < kTo; ++j) {
    V column[kFrom], result[kTo];
    JD_UNROLL
    for (int i = 0; i < kFrom; ++i) column[i] = rows[i][j];
    kAlongAxis(column, result);
    JD_UNROLL
    for (int i = 0; i < kTo; ++i) write(i * kTo + j, result[i]);
  }
}

JD_INLINE auto Reader(Rows<const float> rows) {
  return [rows](int i) JD_INLINE_LAMBDA { return Load<N>(rows.data + i * rows.stride); };
}

JD_INLINE auto Writer(Rows<float> rows) {
  return [rows](int i, V value) JD_INLINE_LAMBDA { Store(rows.data + i * rows.stride, value); };
}

// Calls body(read), where read(i) gives pixel i.
template <class Body>
JD_INLINE void WithPixels(const TilePixels& pixels, const Body& body) {
  WithStorage(pixels.dtype, [&](auto storage) JD_INLINE_LAMBDA {
    using Storage = decltype(storage);
    if constexpr (!std::is_same_v<Storage, double>) {
      body([pixels](int i)
               JD_INLINE_LAMBDA { return Load<N>(static_cast<const Storage*>(pixels.starts[i]) + pixels.channel); });
    }
  });
}

void FromInputs(const TilePixels& pixels, Rows<float> points, const float* norms, float* energy) {
  V squares[2] = {};  // Two chains, so that each addition need not wait for the last.
  WithPixels(pixels, [&](const auto& read) JD_INLINE_LAMBDA {
    const auto read_and_square = [&](int i) JD_INLINE_LAMBDA {
      const V value = read(i);
      squares[i % 2] = Fma(value, value, squares[i % 2]);
      return value;
    };
    Transform<6, 6, Inputs>(read_and_square, Writer(points));
  });
  if (norms) Store(energy, Fma(squares[0] + squares[1], Load<N>(norms), Load<N>(energy)));
}

void FromTaps(Rows<const float> taps, Rows<float> points, float* norms) {
  V squares{};
  for (int i = 0; i < kTileTaps; ++i) squares = Fma(Reader(taps)(i), Reader(taps)(i), squares);
  Store(norms, squares > Load<N>(norms) ? squares : Load<N>(norms));
  Transform<3, 6, Taps>(Reader(taps), Writer(points));
}

void ToOutputs(Rows<const float> points, const TilePixels& pixels, TileOutputSet zero_outputs) {
  const Bits sets = Broadcast<N>(int32_t{zero_outputs});
  Transform<6, 4, Outputs>(Reader(points), [pixels, sets](int i, V value) JD_INLINE_LAMBDA {
    // An output is zeroed by subtracting it from itself. That keeps a NaN from the kernel, as a direct sum over zeros
    // would.
    const V error = BitCast<V>(BitCast<Bits>(value) & ((sets & 1 << i) != 0));
    Store(static_cast<float*>(pixels.starts[i]) + pixels.channel, value - error);
  });
}

void FromOutputs(const TilePixels& pixels, Rows<float> points) {
  WithPixels(pixels, [&](const auto& read) JD_INLINE_LAMBDA { Transform<4, 6, OutputsAdjoint>(read, Writer(points)); });
}

void ToTaps(Rows<const float> points, Rows<float> taps) { Transform<6, 3, TapsAdjoint>(Reader(points), Writer(taps)); }

// The outputs whose windows hold a pixel that is not zero, among the pixels from kFirst to kLast on both axes. Each
// lane keeps a set of its own, so no branch depends on the pixels.
template <int kFirst, int kLast, class Storage>
JD_INLINE TileOutputSet NonzeroWindows(const TilePixels& pixels, int channels) {
  // The outputs whose windows hold each row of pixels, and each column.
  constexpr int32_t kOfRow[] = {0x000f, 0x00ff, 0x0fff, 0xfff0, 0xff00, 0xf000};
  constexpr int32_t kOfColumn[] = {0x1111, 0x3333, 0x7777, 0xeeee, 0xcccc, 0x8888};
  Bits sets{};
  for (int row = kFirst; row <= kLast; ++row) {
    const auto read = [&](int column, int channel) JD_INLINE_LAMBDA {
      const void* pixel = pixels.starts[row * kTileInputSide + column];
      return BitCast<Bits>(Load<N>(static_cast<const Storage*>(pixel) + pixels.channel + channel));
    };
    Bits of_channels[kTileInputSide];
    JD_UNROLL
    for (int column = kFirst; column <= kLast; ++column) of_channels[column] = read(column, channels - N);
    for (int channel = 0; channel < channels - N; channel += N) {
      JD_UNROLL
      for (int column = kFirst; column <= kLast; ++column) of_channels[column] |= read(column, channel);
    }
    // The sign does not count, because masking a negative feature leaves -0.
    Bits of_row{};
    JD_UNROLL
    for (int column = kFirst; column <= kLast; ++column)
      of_row |= ((of_channels[column] & INT32_MAX) != 0) & kOfColumn[column];
    sets |= of_row & kOfRow[row];
  }
  int32_t set = 0;
  for (int lane = 0; lane < N; ++lane) set |= sets[lane];
  return static_cast<TileOutputSet>(set);
}

// Every window holds one of the four middle pixels, so dense features cost a look at only those.
TileOutputSet WithZeroWindows(const TilePixels& pixels, int channels, TileOutputSet candidates) {
  WithStorage(pixels.dtype, [&](auto storage) JD_INLINE_LAMBDA {
    using Storage = decltype(storage);
    if constexpr (!std::is_same_v<Storage, double>) {
      candidates &= ~NonzeroWindows<2, 3, Storage>(pixels, channels);
      if (candidates) candidates &= ~NonzeroWindows<0, 5, Storage>(pixels, channels);
    }
  });
  return candidates;
}

}  // namespace

constexpr WinogradLoops JD_VECTOR_SET::kWinogradLoops{FromInputs,  FromTaps, ToOutputs,
                                                      FromOutputs, ToTaps,   WithZeroWindows};

}  // namespace jax_deform::cpu
