// The result and gradients of a case by plain loops in double, sharing no maths with the kernels.
#pragma once

#include <algorithm>

#include "random_case.h"

namespace jax_deform::test {

using Values = std::vector<double>;

struct Expected {
  Values y, dx, doffset, dmask, dkernel, dbias;
};

// Steps through all indices below `shape` in row-major order.
template <class Body>
void ForEachIndex(const Dims& shape, const Body& body) {
  if (std::count(shape.begin(), shape.end(), 0)) return;
  for (Dims index(shape.size());;) {
    body(index);
    size_t axis = shape.size();
    while (axis > 0 && ++index[axis - 1] == shape[axis - 1]) index[--axis] = 0;
    if (axis == 0) return;
  }
}

struct Corner {
  int64_t pixel;
  double weight, slope[kMaxRank];
};

inline int64_t SupportOf(const GeometryAttributes& g) {
  return std::lround(std::sqrt(g.filters.size() / g.boundary.size()));
}

// The corners of one sample that lie in the image. Its offsets must be finite.
inline std::vector<Corner> CornersOf(const GeometryAttributes& g, int64_t level, const int64_t* window, const Dims& tap,
                                     const double* offset) {
  const int rank = static_cast<int>(tap.size());
  int64_t first = 0;
  for (auto shape = g.levels.begin(); shape < g.levels.begin() + level * rank; shape += rank) {
    first += std::accumulate(shape, shape + rank, int64_t{1}, std::multiplies<>());
  }
  std::vector<Corner> corners;
  const int64_t support = SupportOf(g);
  ForEachIndex(Dims(rank, support), [&](const Dims& side) {
    Corner corner{0, 1, {1, 1, 1}};
    for (int axis = 0; axis < rank; ++axis) {
      const auto boundary = static_cast<Boundary>(g.boundary[axis]);
      const double size = g.levels[level * rank + axis];
      const double base = window[axis] * g.strides[axis] - g.pad_low[axis] + tap[axis] * g.dilation[axis];
      const double below = std::floor(offset[axis]), shifted = offset[axis] - below + support % 2 * 0.5;
      const double up = support == 1 ? std::nearbyint(std::fmod(base + below, 2) + (offset[axis] - below)) -
                                           std::fmod(base + below, 2)
                                     : std::floor(shifted);
      const double fraction = shifted - up;
      const bool repeats = boundary != Boundary::kZeros && boundary != Boundary::kEdge;
      const double common_period = 2 * size * std::max(size - 1, 1.0);
      double at = base + up + side[axis] - (support - 1) / 2 + (repeats ? std::fmod(below, common_period) : below);
      while (repeats && (at < 0 || at >= size)) {
        if (boundary == Boundary::kWrap) at += at < 0 ? size : -size;
        if (boundary == Boundary::kSymmetric) at = at < 0 ? -1 - at : 2 * size - 1 - at;
        if (boundary == Boundary::kReflect) at = size == 1 ? 0 : at < 0 ? -at : 2 * size - 2 - at;
      }
      if (boundary == Boundary::kEdge) at = std::clamp(at, 0.0, size - 1);
      if (at < 0 || at >= size) return;
      corner.pixel = static_cast<int64_t>(corner.pixel * size + at);
      double weight = 0, slope = 0;
      for (int64_t power = 0; power < support; ++power) {
        const double coefficient =
            1.0 * g.filters[(axis * support + side[axis] + 1) * support - 1 - power] / g.filter_denominator[0];
        weight += coefficient * std::pow(fraction, power);
        if (power > 0) slope += coefficient * power * std::pow(fraction, power - 1);
      }
      corner.weight *= weight;
      for (int other = 0; other < rank; ++other) corner.slope[other] *= other == axis ? slope : weight;
    }
    corner.pixel += first;
    corners.push_back(corner);
  });
  return corners;
}

inline Values Decode(const Array& array) {
  Values values(array ? array.size() : 0);
  for (size_t i = 0; i < values.size(); ++i) values[i] = array.Get(i);
  return values;
}

// A gradient that a non-finite offset leaves unspecified is NaN.
inline Expected Compute(const Case& c) {
  const Values x = Decode(c.x), offset = Decode(c.offset), mask = Decode(c.mask), kernel = Decode(c.kernel);
  const Values bias = Decode(c.bias), dy = Decode(c.cotangent);
  Expected e{Values(dy.size()),   Values(x.size()),      Values(offset.size()),
             Values(mask.size()), Values(kernel.size()), Values(bias.size())};
  const int64_t rank = c.offset.dims.back(), taps = c.offset.dims.end()[-2], groups = c.offset.dims.end()[-3];
  const int64_t channels = c.x.dims.back(), features = c.y.dims.back();
  const int64_t inputs = c.kernel ? c.kernel.dims.end()[-2] : 1, outputs = features / (channels / inputs);

  ForEachIndex(Dims(c.y.dims.begin(), c.y.dims.end() - 1), [&](const Dims& pixel) {
    const Dims image(pixel.begin(), pixel.begin() + c.batch.size());
    const int64_t y0 = c.y.Find(pixel), x0 = c.x.Find(image), kernel0 = c.kernel ? c.kernel.Find(image) : 0;
    for (int64_t o = 0, b = c.bias ? c.bias.Find(image) : 0; c.bias && o < features; ++o) {
      e.y[y0 + o] += bias[b + o], e.dbias[b + o] += dy[y0 + o];
    }
    int64_t k = 0;
    ForEachIndex(c.geometry.kernel_shape, [&](const Dims& tap) {
      const int64_t level = k < c.geometry.level_taps[0] ? 0 : 1;
      for (int64_t group = 0; group < groups; ++group) {
        const int64_t m = c.mask ? c.mask.Find(pixel) + group * taps + k : 0;
        const int64_t d = c.offset.Find(pixel) + (group * taps + k) * rank;
        const bool lost = !std::all_of(&offset[d], &offset[d] + rank, [](double v) { return std::isfinite(v); });
        const auto corners =
            lost ? std::vector<Corner>() : CornersOf(c.geometry, level, &pixel[image.size()], tap, &offset[d]);
        const double scale = c.mask ? mask[m] : 1;
        if (lost) std::fill_n(&e.doffset[d], rank, NAN);
        for (int64_t channel = group * channels / groups; channel < (group + 1) * channels / groups; ++channel) {
          double sample = lost ? NAN : 0, gradient = 0;
          for (const Corner& corner : corners) sample += corner.weight * x[x0 + corner.pixel * channels + channel];
          for (int64_t o = channel / inputs * outputs, end = o + outputs; o < end; ++o) {
            const int64_t w = kernel0 + (k * inputs + channel % inputs) * features + o;
            const double weight = c.kernel ? kernel[w] : 1;
            e.y[y0 + o] += weight * scale * sample;
            gradient += weight * dy[y0 + o];
            if (c.kernel) e.dkernel[w] += scale * sample * dy[y0 + o];
          }
          if (c.mask) e.dmask[m] += gradient * sample;
          for (const Corner& corner : corners) {
            const int64_t at = x0 + corner.pixel * channels + channel;
            e.dx[at] += gradient * scale * corner.weight;
            for (int axis = 0; axis < rank; ++axis)
              e.doffset[d + axis] += gradient * scale * corner.slope[axis] * x[at];
          }
        }
      }
      ++k;
    });
  });
  return e;
}

}  // namespace jax_deform::test
