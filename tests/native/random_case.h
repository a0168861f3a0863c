// A random call. Its values are small multiples of a half, so every sum is exact in float32, but for filters of over
// two pixels and Winograd's algorithm.
#pragma once

#include <random>

#include "array.h"
#include "common/geometry.h"

namespace jax_deform::test {

const Dims kLinear{-2, 2, 2, 0};  // over a denominator of 2

struct Case {
  GeometryAttributes geometry;
  Dims batch;
  bool predictor = false;
  Array x, offset, mask, kernel, bias, cotangent;
  Array y, dx, doffset, dmask, dkernel, dbias;
  bool plain = false;  // whether the kernels are given no offset
};

// Few calls of kAny suit the bands or Winograd's algorithm, so the other kinds aim at them.
enum class Kind { kAny, kNarrow, kPredictor };

class CaseMaker {
 public:
  explicit CaseMaker(unsigned seed, Kind kind = Kind::kAny) : random_(seed), kind_(kind) {}

  // A large case spans several tiles, slabs and threads.
  Case Make(bool large) {
    Case c;
    const bool any = kind_ == Kind::kAny, narrow = kind_ == Kind::kNarrow, predictor = kind_ == Kind::kPredictor;
    const int rank = Pick({any ? 1 : 2, 2, 2, 3}), levels = predictor ? 1 : Pick({1, 1, 1, 2});
    const bool convolve = predictor || Pick({true, false}), linear = !any || Pick({true, convolve, false});
    const int support = linear ? 2 : Pick({1, 2, 3, 4, 5, 6});
    const bool few = Pick({true, false, false}), heavy = large && !few;
    GeometryAttributes& g = c.geometry;
    int64_t taps = 1, pixels = 0;
    for (int axis = 0; axis < rank; ++axis) {
      g.output_shape.push_back(large ? Dims{300, 18, 7}[rank - 1] + Pick({0, 1}) : Pick({1, 1, 2, 3, 5}));
      if (large && few && axis == 0) g.output_shape[0] *= 8;
      g.kernel_shape.push_back((support > 2 && (large || rank == 3) ? 1 : Pick({1, 2, rank == 3 ? 2 : 3})) *
                               (axis == 0 ? levels : 1));
      g.strides.push_back(Pick({0, 1, 1, 2})), g.dilation.push_back(Pick({0, 1, 1, 2}));
      g.pad_low.push_back(Pick({-1, 0, 1, 2})), g.boundary.push_back(Pick({0, 0, 0, 1, 2, 3, 4}));
      g.filters = Join(g.filters, linear ? kLinear : RandomFilter(support));
      if (predictor) g.boundary[axis] = 0;
      if (predictor) g.strides[axis] = 1;
      if (predictor && axis < rank - 2) g.output_shape[axis] = Pick({1, 2});
      if (predictor && axis >= rank - 2)
        g.output_shape[axis] = Pick({11, 12, 13}), g.kernel_shape[axis] = 3, g.dilation[axis] = 1;
      taps *= g.kernel_shape.back();
    }
    g.filter_denominator = {2};
    g.never_negative = Dims(rank);
    g.level_taps = {levels == 1 ? taps : Pick<int64_t>({1, taps / 2, taps - 1})};
    if (levels == 2) g.level_taps.push_back(taps - g.level_taps[0]);
    for (int level = 0; level < levels; ++level) {
      int64_t size = 1;
      for (int axis = 0; axis < rank; ++axis)
        size *= g.levels.emplace_back(large || predictor ? g.output_shape[axis] : Pick({any ? 1 : 2, 4, 7}));
      pixels += size;
    }
    c.batch = {large ? 2 : Pick({0, 1, 1, 2, 2, 2, 3}), Pick({1, 2})};

    int64_t channels = few     ? Pick({1, 2, 3, 4})
                       : heavy ? Pick({48, 64, 96})
                               : Pick({5, 6, 8, 16, 20, 31, 32, 48, 64, 70, 260});
    int64_t groups = Divisor(channels), feature_groups = Pick({true, false}) ? 1 : Divisor(channels);
    int64_t outputs = feature_groups > 4 || large ? Pick({1, 2, 3, 9}) : Pick({1, 4, 7, 16, 25, 64, 70, 270});
    if (narrow) {
      const int64_t width = few ? channels : Pick({6, 8, 12, 16, large ? 8 : 32, large ? 8 : 64});
      groups = Pick({1, 2, convolve ? 8 : 3, convolve ? 8 : 1}), channels = groups * width, feature_groups = 1;
      outputs = std::min<int64_t>(outputs, 25);
    }
    if (predictor)
      channels = Pick({32, 35, 100}), groups = feature_groups = 1, outputs = Pick({27, 32, channels < 99 ? 110 : 45});
    const int64_t features = convolve ? feature_groups * outputs : channels;

    const Dtype data = any ? AnyDtype() : Pick({Dtype::kFloat32, Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16});
    c.x = Filled(data, Join(Broadcast(c.batch), {pixels, channels}), {-2, -1, 0, 1, 2});
    c.offset = Filled(AnyDtype(), PerPixel(c, {groups, taps, rank}), {-3.5, -2, -1, -0.5, 0, 0, 0.5, 1, 1.5, 4});
    const double far = c.offset.dtype == Dtype::kFloat16 ? 0x1.8p14 : Pick({0x1.8p30, 0x1p31, 0x1.8p100});
    for (int i = Pick({0, 0, narrow ? 1 : 3}); i > 0 && c.offset.size() > 0; --i) {
      c.offset.Set(random_() % c.offset.size(), Pick<double>({far, -far, NAN, INFINITY, -INFINITY}));
    }
    if (Pick({true, false})) c.mask = Filled(AnyDtype(), PerPixel(c, {groups, taps}), {-1, 0, 0.5, 1});
    if (convolve)
      c.kernel =
          Filled(data, Join(narrow ? Dims{1, 1} : Broadcast(c.batch), {taps, channels / feature_groups, features}),
                 {-1, 0, 1});
    c.predictor = predictor;
    if (convolve && !predictor && Pick({true, false}))
      c.bias = Filled(data, Join(Broadcast(c.batch), {features}), {-1, 2});
    c.y = Array(data, Join(c.batch, Join(g.output_shape, {features})));
    c.cotangent = Filled(data, c.y.dims, {-1, 0, 1});

    // A gradient that is a sum over images or pixels has the dtype of sums.
    const auto gradient = [&](const Array& operand, const Dims& unshared) {
      const bool summed = unshared.empty() || !std::equal(unshared.begin(), unshared.end(), operand.dims.begin());
      return operand && Pick({true, true, false}) ? Array(summed ? Accumulation(data) : operand.dtype, operand.dims)
                                                  : Array();
    };
    const Dims every_pixel = Join(c.batch, g.output_shape);
    c.dx = gradient(c.x, c.batch), c.doffset = gradient(c.offset, every_pixel);
    if (c.mask) c.dmask = gradient(c.mask, every_pixel);
    c.dkernel = gradient(c.kernel, {}), c.dbias = gradient(c.bias, {});
    return c;
  }

 private:
  template <class T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  // The kernels must take any polynomials, so these belong to no real filter.
  Dims RandomFilter(int support) {
    Dims polynomials(support * support);
    for (int64_t& coefficient : polynomials) coefficient = Pick({-2, 0, 0, 0, 2});
    return polynomials;
  }

  Dtype AnyDtype() {
    return Pick({Dtype::kFloat32, Dtype::kFloat32, Dtype::kFloat64, Dtype::kBFloat16, Dtype::kFloat16});
  }

  int64_t Divisor(int64_t n) {
    const int64_t choice = Pick<int64_t>({1, 1, 2, 3, 4, n / 8, n / 2, n});
    return choice > 0 && n % choice == 0 ? choice : 1;
  }

  static Dims Join(Dims first, const Dims& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }

  Dims Broadcast(Dims dims) {
    for (int64_t& size : dims) size = random_() % (kind_ == Kind::kAny ? 4 : 16) ? size : 1;
    return dims;
  }

  Dims PerPixel(const Case& c, const Dims& point) {
    return Join(Broadcast(Join(c.batch, c.geometry.output_shape)), point);
  }

  Array Filled(Dtype dtype, const Dims& dims, std::initializer_list<double> values) {
    Array array(dtype, dims);
    for (int64_t i = 0, size = array.size(); i < size; ++i) array.Set(i, Pick(values));
    return array;
  }

  std::mt19937 random_;
  Kind kind_;
};

}  // namespace jax_deform::test
