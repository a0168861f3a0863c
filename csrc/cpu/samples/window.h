// The pixel under each tap of a plain convolution's window. Without offsets there are no coordinates and no
// interpolation: the products read the pixels where they lie.
#pragma once

#include <algorithm>

#include "common/coordinates.h"
#include "cpu/problem.h"
#include "cpu/runtime/arena.h"
#include "cpu/simd/routines.h"

namespace jax_deform::cpu {

// One axis of a window. A place is an output pixel. At each of `count` places, tap k reads the pixel `start + place *
// stride + k * step` of an axis of `size` pixels.
struct Axis {
  int count = 1, size = 1, taps = 1, start = 0, stride = 1, step = 1;
  Boundary boundary = Boundary::kZeros;

  int Position(int place, int tap) const { return start + place * stride + tap * step; }
  bool Inside(int position) const { return position >= 0 && position < size; }

  // The pixel that a tap reads, or kOutside if it reads a zero.
  int Pixel(int place, int tap) const {
    const int position = Position(place, tap);
    if (Inside(position)) return position;
    if (boundary == Boundary::kZeros) return kOutside;
    if (boundary == Boundary::kEdge) return position < 0 ? 0 : size - 1;
    return PixelInPeriod(boundary, Modulo(position, Period(boundary, size)), size);
  }
};

// Consecutive places along the last axis. Places are numbered through the whole batch, image after image.
struct Line {
  int64_t image;
  int place[kMaxRank];
  int count;
  int row;  // how many places of the range being walked came before
};

// A window always has three axes here. In fewer dimensions, the first axes have one place and one tap.
struct Window {
  Axis axes[kMaxRank];

  explicit Window(const Geometry& g) {
    for (int i = 0; i < g.rank; ++i) {
      axes[kMaxRank - g.rank + i] = {g.output_shape[i], g.levels[0].shape[i], g.kernel_shape[i], -g.pad_low[i],
                                     g.strides[i],      g.dilation[i],        g.boundary[i]};
    }
  }

  int places() const { return axes[0].count * axes[1].count * axes[2].count; }
  int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }

  void UnravelTap(int tap, int* coordinates) const {
    const int shape[] = {axes[0].taps, axes[1].taps, axes[2].taps};
    Unravel<kMaxRank>(tap, shape, coordinates);
  }

  template <class Body>
  void ForEachLine(int64_t begin, int rows, const Body& body) const {
    const int shape[] = {axes[0].count, axes[1].count, axes[2].count};
    Line line{begin / places(), {}, 0, 0};
    Unravel<kMaxRank>(static_cast<int>(begin % places()), shape, line.place);
    for (; line.row < rows; line.row += line.count) {
      line.count = std::min(rows - line.row, shape[2] - line.place[2]);
      body(line);
      line.place[2] = 0;
      if (++line.place[1] == shape[1]) line.place[1] = 0, ++line.place[0];
      if (line.place[0] == shape[0]) line.place[0] = 0, ++line.image;
    }
  }
};

// Whether an operand can be read and written where it lies.
template <class T>
bool Holds(const Operand& operand) {
  return operand.dtype == kDtypeOf<T>;
}

// One thread's table of the pixels under a few windows. Half-precision pixels are widened into scratch first.
template <class T>
class WindowReader {
 public:
  // `source` has pixels of `pixel_size` channels. The other sizes are the most that Read will be asked for.
  WindowReader(const Operand& source, int pixel_size, int rows, int taps, int channels, const Routines<T>& routines,
               Arena& arena)
      : source_(source),
        routines_(routines),
        pixel_size_(pixel_size),
        capacity_(rows),
        zeros_(arena.Take<T>(channels)),
        table_(arena.Take<const void*>(int64_t{rows} * taps)),
        widened_table_(arena.Take<const void*>(Holds<T>(source) ? 0 : int64_t{rows} * taps)),
        widened_(arena.Take<T>(Holds<T>(source) ? 0 : int64_t{rows} * taps * channels)) {}

  static int64_t BytesPerRow(const Operand& source, int64_t taps, int channels) {
    return taps * (Holds<T>(source) ? sizeof(void*) : 2 * sizeof(void*) + channels * sizeof(T));
  }

  // Lists the pixels under the windows as a matrix, with a row for each place from `begin` on and a run for each of
  // `taps`. With `as_stored`, half-precision pixels are not widened.
  Runs<T> Read(const Window& window, int64_t begin, int rows, Range taps, Range channels,
               bool as_stored = false) const {
    const Axis &outer = window.axes[0], &middle = window.axes[1], &inner = window.axes[2];
    const int64_t pixel_bytes = int64_t{pixel_size_} * SizeOf(source_.dtype);
    std::fill_n(zeros_, channels.count, T{0});
    int first_tap[kMaxRank];
    window.UnravelTap(taps.first, first_tap);
    window.ForEachLine(begin, rows, [&](const Line& line) {
      const char* image = static_cast<const char*>(source_.At(source_.Start(line.image) + channels.first));
      int tap[] = {first_tap[0], first_tap[1], first_tap[2]};
      for (Index run = 0; run < taps.count; ++run) {
        const void** entries = table_ + run * capacity_ + line.row;
        const int64_t z = outer.Pixel(line.place[0], tap[0]), y = middle.Pixel(line.place[1], tap[1]);
        if (z == kOutside || y == kOutside) {
          std::fill_n(entries, line.count, zeros_);
        } else {
          ListLine(inner, line, tap[2], image + (z * middle.size + y) * inner.size * pixel_bytes, pixel_bytes, entries);
        }
        if (++tap[2] == inner.taps) tap[2] = 0, ++tap[1];
        if (tap[1] == middle.taps) tap[1] = 0, ++tap[0];
      }
    });
    if (!widened_ || as_stored) return {nullptr, 1, capacity_, table_};
    Widen(rows, taps.count, channels.count, inner.step < 0 ? -1 : 1);
    return {nullptr, 1, capacity_, widened_table_};
  }

 private:
  void ListLine(const Axis& axis, const Line& line, int tap, const char* pixels, int64_t pixel_bytes,
                const void** entries) const {
    const auto outside = [&](int i) { return !axis.Inside(axis.Position(line.place[2] + i, tap)); };
    const auto list = [&](int i) {
      const int pixel = axis.Pixel(line.place[2] + i, tap);
      entries[i] = pixel == kOutside ? static_cast<const void*>(zeros_) : pixels + pixel * pixel_bytes;
    };
    int begin = 0, end = line.count;
    while (begin < end && outside(begin)) list(begin++);
    while (begin < end && outside(end - 1)) list(--end);
    int64_t at = axis.Position(line.place[2] + begin, tap) * pixel_bytes;
    for (const int64_t stride = axis.stride * pixel_bytes; begin < end; at += stride) entries[begin++] = pixels + at;
  }

  // Widens the listed pixels into scratch. A tap usually reads the pixel that the tap before it reads `shift` places
  // further on, and that pixel is widened only once. Adjacent pixels are widened in one call.
  void Widen(int rows, int taps, int channels, int shift) const {
    const int64_t bytes = int64_t{channels} * SizeOf(source_.dtype);
    const char* first = nullptr;
    Index done = 0, waiting = 0;
    const auto widen_waiting = [&] {
      if (waiting > 0) routines_.conversions.read(source_.dtype, first, waiting * channels, widened_ + done * channels);
      done += waiting, waiting = 0;
    };
    for (Index tap = 0; tap < taps; ++tap) {
      for (Index row = 0; row < rows; ++row) {
        const Index at = tap * capacity_ + row, before = at - capacity_ + shift;
        if (table_[at] == zeros_) {
          widened_table_[at] = zeros_;
        } else if (tap > 0 && row + shift >= 0 && row + shift < rows && table_[at] == table_[before]) {
          widened_table_[at] = widened_table_[before];
        } else {
          if (table_[at] != first + waiting * bytes) widen_waiting(), first = static_cast<const char*>(table_[at]);
          widened_table_[at] = widened_ + (done + waiting++) * channels;
        }
      }
    }
    widen_waiting();
  }

  const Operand& source_;
  const Routines<T> routines_;
  const int pixel_size_;
  const Index capacity_;
  T* const zeros_;
  const void **const table_, **const widened_table_;  // [tap][row]
  T* const widened_;
};

}  // namespace jax_deform::cpu
