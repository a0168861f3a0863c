// From offsets to footprints. This is the only code of the engine that knows of boundaries and of filters' weights. Its
// vectors run across samples.
#include "common/coordinates.h"
#include "cpu/engine/footprints.h"
#include "cpu/simd/shuffle.h"

namespace jax_deform::cpu {
namespace {

// An int for each lane of a Vector<T>. A comparison of such vectors gives -1 in the lanes where it holds, and else 0.
template <class T>
using Ints = Vector<int, kLanes<T>>;

template <class T>
JD_INLINE Vector<T> Select(Ints<T> condition, Vector<T> chosen, Vector<T> otherwise) {
  return Convert<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>, kLanes<T>>(condition) ? chosen : otherwise;
}

// The pixels that the filter reads along one axis, for a vector of samples.
// kPlain promises the boundary "zeros" and an axis of at least kSupport pixels, which saves a third of the work.
template <class T, int kSupport, bool kPlain>
class AxisFootprint {
  static constexpr int N = kLanes<T>;

 public:
  // The slots' pixels, which lie inside the image. They are consecutive unless they wrap around or the axis is too
  // short.
  Ints<T> pixels[kSupport];

  // `first` is the position of the filter's first pixel, before the boundary is applied.
  JD_INLINE AxisFootprint(Boundary boundary, Ints<T> first, Ints<T> size) {
    const Ints<T> zero{}, last = size - 1;
    Ints<T> lowest = first;
    JD_UNROLL
    for (int i = 0; i < kSupport; ++i) read_[i] = first + i;
    // With AVX-512's masks, a narrow filter's border costs less than a branch that is mispredicted.
    constexpr bool kSkipsBorders = kSupport > 2 || kLanes<float> < 16;
    all_inside_ = kSkipsBorders && !Any((first < 0) | (first > size - kSupport));
    if (all_inside_) {
      JD_UNROLL
      for (int i = 0; i < kSupport; ++i) pixels[i] = read_[i];
      return;
    }
    if constexpr (kPlain) {
      pixels[0] = Max(Min(first, size - kSupport), zero);
      return;
    }
    if (boundary == Boundary::kEdge) {
      JD_UNROLL
      for (int i = 0; i < kSupport; ++i) read_[i] = Min(Max(read_[i], zero), last);
    } else if (boundary != Boundary::kZeros) {
      lowest = Fold(boundary, first, size);
    }
    const Ints<T> start = Max(Min(lowest, size - kSupport), zero);
    JD_UNROLL
    for (int i = 0; i < kSupport; ++i) {
      held_[i] = start + i;
      if (boundary == Boundary::kWrap) held_[i] = size < kSupport ? held_[i] : read_[i];
      pixels[i] = Min(held_[i], last);
      if (boundary == Boundary::kZeros) held_[i] = held_[i] < size ? held_[i] : zero + INT32_MIN;
    }
  }

  // Each slot gets the sum of the polynomials of those of the filter's pixels that fall on the slot's pixel. So beyond
  // an edge, a linear sample is exactly one pixel, and its slope is exactly 0.
  JD_INLINE void Weigh(const AxisRule<T>& rule, bool slope, Vector<T> fraction, Vector<T>* weights) const {
    const auto& polynomials = rule.polynomials[slope];
    const Vector<T> zero_or_nan = fraction - fraction;
    Vector<T> values[kSupport];
    JD_UNROLL
    for (int i = 0; i < kSupport; ++i) {
      values[i] = kSupport > 1 ? Broadcast<N>(polynomials[i][0]) : zero_or_nan + polynomials[i][0];
      JD_UNROLL
      for (int k = 1; k < kSupport; ++k) values[i] = Fma(values[i], fraction, Broadcast<N>(polynomials[i][k]));
      if (kSupport > 2 && !slope) values[i] = Max(Broadcast<N>(rule.least_weight), values[i]);
      weights[i] = values[i];
    }
    if (all_inside_) return;
    JD_UNROLL
    for (int slot = 0; slot < kSupport; ++slot) {
      weights[slot] = zero_or_nan;
      JD_UNROLL
      for (int i = 0; i < kSupport; ++i) {
        const Ints<T> falls_here = kPlain ? pixels[0] - read_[0] == i - slot : read_[i] == held_[slot];
        weights[slot] = Select<T>(falls_here, kPlain || i == 0 ? values[i] : weights[slot] + values[i], weights[slot]);
      }
    }
  }

 private:
  // Applies a periodic boundary to `read_`, and returns the lowest of those pixels.
  JD_INLINE Ints<T> Fold(Boundary boundary, Ints<T> first, Ints<T> size) {
    const Ints<T> zero{}, doubled = boundary == Boundary::kReflect ? Max(size + size - 2, zero + 1) : size + size;
    const Ints<T> period = boundary == Boundary::kWrap ? size : doubled;
    const Ints<T> mirror = period - (boundary == Boundary::kSymmetric ? 1 : 0);
    Ints<T> phase = first < 0 ? first + period : first >= period ? first - period : first, lowest = size;
    if (Any((phase < 0) | (phase >= period))) {  // Few samples lie more than a period away, and dividing is slow.
      phase -= Convert<int, N>(Convert<double, N>(phase) / Convert<double, N>(period)) * period;
      phase = phase < 0 ? phase + period : phase;
    }
    JD_UNROLL
    for (int i = 0; i < kSupport; ++i) {
      read_[i] = phase < size ? phase : mirror - phase;
      lowest = Min(lowest, read_[i]);
      phase = phase + 1 < period ? phase + 1 : zero;
    }
    return lowest;
  }

  Ints<T> read_[kSupport];  // the pixel that each of the filter's rows reads. Under "zeros" it may lie outside.
  Ints<T> held_[kSupport];  // the pixel whose weights each slot holds. It is set only if Weigh needs it.
  bool all_inside_;
};

template <class T, int kRank, int kSupport, bool kPlain>
bool LocateAs(Footprints<T>& footprints, const Pattern pattern, const AxisRule<T>* __restrict rules, const T* offsets,
              bool in_detail) {
  constexpr int N = kLanes<T>;
  const Vector<T> far = Broadcast<N>(T{kFarOffset}), half = Broadcast<N>(T{0.5});
  const auto ints = [](auto condition) JD_INLINE_LAMBDA { return Convert<int, N>(condition); };
  const Footprints<T> f = footprints;  // No store can change a copy, so its fields stay in registers.
  Vector<int, kLanes<float>> clamped{};
  Ints<T> broken{};
  for (Index s = 0, count = RoundUp(f.count, kSampleAlignment); s < count; s += N) {
    Vector<T> offset[kRank], weights[kRank][kSupport];
    Ints<T> elements[kRank][kSupport];
    LoadInterleaved<kRank>(offsets + s * kRank, offset);
    // The next block's offsets and masks usually follow this block's. This loop's arithmetic hides the wait for them.
    JD_UNROLL
    for (int i = 0; i < kRank; ++i) __builtin_prefetch(offsets + (s + f.count) * kRank + i * N);
    __builtin_prefetch(f.mask + s + f.count);
    JD_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      const Index along = axis * pattern.stride + s;
      const Vector<T> near = Min(Max(offset[axis], -far), far), whole = Floor(near);
      Vector<T> fraction = Fma(offset[axis], Vector<T>{}, near - whole);  // NaN if the offset is not finite
      Ints<T> pixel =
          pattern.window_start[axis] + Load<N>(pattern.step + axis * pattern.step_stride + s) + Convert<int, N>(whole);
      clamped |= BitCast<decltype(clamped)>(near) ^ BitCast<decltype(clamped)>(offset[axis]);
      if constexpr (kSupport % 2) {  // This is Filter::RoundsUp.
        const Ints<T> tie_goes_up = kSupport > 1 ? ~Ints<T>{} : -(pixel & 1);
        const Ints<T> up = ints(near > whole + half) | (ints(fraction == half) & tie_goes_up);
        pixel -= up;
        fraction += Select<T>(up, -half, half);
      }
      const AxisFootprint<T, kSupport, kPlain> footprint(rules[axis].boundary, pixel - (kSupport - 1) / 2,
                                                         Load<N>(pattern.size + along));
      const Ints<T> pitch = Load<N>(pattern.pitch + along), start = axis ? Ints<T>{} : Load<N>(pattern.first + s);
      Slot<T>* const slots = f.axes + axis * kSupport;
      Vector<T> slopes[kSupport];
      footprint.Weigh(rules[axis], false, fraction, weights[axis]);
      if (in_detail) {
        footprint.Weigh(rules[axis], true, fraction, slopes);
        JD_UNROLL
        for (int i = 0; i < kSupport; ++i) {
          Store(slots[i].weight + s, weights[axis][i]);
          Store(slots[i].slope + s, slopes[i]);
        }
      }
      JD_UNROLL
      for (int i = 0; i < kSupport; ++i)
        elements[axis][i] = kPlain && i > 0 ? elements[axis][i - 1] + pitch : start + footprint.pixels[i] * pitch;
      if (!kPlain && axis == kRank - 1) broken |= footprint.pixels[kSupport - 1] - footprint.pixels[0] - (kSupport - 1);
    }

    Vector<T> masked[kSupport];
    JD_UNROLL
    for (int i = 0; i < kSupport; ++i) {
      masked[i] = weights[kRank - 1][i] * Load<N>(f.mask + s);
      if (kSupport != 2) Store(f.across[i].masked[0] + s, masked[i]);
      if (i > 0) Store(f.across[i].element + s, elements[kRank - 1][i] - elements[kRank - 1][0]);
    }
    const auto keep_row = [&](int row, Ints<T> element, Vector<T> weight) JD_INLINE_LAMBDA {
      Store(f.rows[row].element + s, element + elements[kRank - 1][0]);
      // In two dimensions the rows are the first axis's slots, whose detail has been stored.
      if (in_detail ? kRank != 2 : kSupport != 2) Store(f.rows[row].weight + s, weight);
      for (int i = 0; kSupport == 2 && i < 2; ++i) Store(f.rows[row].masked[i] + s, weight * masked[i]);
    };
    if constexpr (kRank == 1) keep_row(0, Ints<T>{}, Broadcast<N>(T{1}));
    for (int i = 0; i < kSupport; ++i) {
      if constexpr (kRank == 2) keep_row(i, elements[0][i], weights[0][i]);
      if constexpr (kRank == 3) {
        JD_UNROLL
        for (int j = 0; j < kSupport; ++j)
          keep_row(i * kSupport + j, elements[0][i] + elements[1][j], weights[0][i] * weights[1][j]);
      }
    }
  }
  footprints.rows_are_whole = !Any(broken);
  return !Any(clamped);
}

template <class T>
bool LocateBlock(Footprints<T>& f, const Pattern& pattern, const AxisRule<T>* rules, const T* offsets, bool in_detail) {
  bool plain = true;
  for (int axis = 0; axis < f.rank; ++axis)
    plain &= rules[axis].boundary == Boundary::kZeros && rules[axis].fits_filter;
  return WithConstant<1, kMaxRank>(f.rank, [&](auto rank) {
    return WithConstant<1, kMaxSupport>(f.support, [&](auto support) {
      constexpr int kRank = decltype(rank)::value, kSupport = decltype(support)::value;
      const auto locate = plain ? LocateAs<T, kRank, kSupport, kSupport <= 2> : LocateAs<T, kRank, kSupport, false>;
      return locate(f, pattern, rules, offsets, in_detail);
    });
  });
}

// The lowest row and the lowest step together bound the corners from below, and the highest ones from above.
template <class T>
Band Reach(const Footprints<T>& f) {
  int64_t first = 0, last = 0;
  const auto add = [&](const Slot<T>* slots, int count, int lowest) {
    int highest = 0;
    for (const Slot<T>* slot = slots; slot < slots + count; ++slot) {
      for (int s = 0; s < f.count; ++s)
        lowest = Min(lowest, slot->element[s]), highest = Max(highest, slot->element[s]);
    }
    first += lowest, last += highest;
  };
  add(f.rows, f.row_count, INT32_MAX);
  add(f.across + 1, f.support - 1, 0);
  return {static_cast<int>(first), static_cast<int>(Min<int64_t>(last + 1, INT32_MAX))};
}

}  // namespace

constexpr ForBothTypes<LocateLoops> JD_VECTOR_SET::kLocateLoops{{LocateBlock<float>, Reach<float>},
                                                                {LocateBlock<double>, Reach<double>}};

}  // namespace jax_deform::cpu
