#include "common/geometry.h"

#include <algorithm>
#include <cstdlib>

namespace jax_deform {
namespace {

// Copies one value for each axis from `values`, starting at `first`.
void CopyAxes(const char* name, const Dims& values, size_t first, int rank, int64_t low, int64_t high, int* out) {
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t value = values[first + axis];
    Require(low <= value && value <= high, name, " must lie between ", low, " and ", high, ", got ", values);
    out[axis] = static_cast<int>(value);
  }
}

int Product(const char* name, const int* shape, int rank, int64_t limit) {
  int64_t product = 1;
  for (int axis = 0; axis < rank; ++axis) product = std::min(product * shape[axis], limit + 1);
  Require(product <= limit, name, " must have at most ", limit, " elements");
  return static_cast<int>(product);
}

void ReadFilters(const GeometryAttributes& attributes, int rank, Filter* filters) {
  const Dims &numerators = attributes.filters, &denominator = attributes.filter_denominator;
  int support = 1;
  while (support < kMaxSupport && size_t(rank * support * support) < numerators.size()) ++support;
  Require(numerators.size() == size_t(rank * support * support), "filters must hold a square table for each of ", rank,
          " axes, with 1 to ", kMaxSupport, " rows, got ", numerators.size(), " numbers");
  Require(denominator.size() == 1 && denominator[0] > 0, "filter_denominator must be one positive number, got ",
          denominator);
  const int64_t* numerator = numerators.data();
  for (Filter* filter = filters; filter < filters + rank; ++filter) {
    filter->support = support;
    for (int i = 0; i < support * support; ++i)
      filter->polynomials[i / support][i % support] = static_cast<double>(*numerator++) / denominator[0];
  }
}

}  // namespace

Geometry MakeGeometry(const GeometryAttributes& attributes) {
  Geometry g{};
  const size_t rank = attributes.output_shape.size();
  Require(1 <= rank && rank <= kMaxRank, "output_shape must have 1 to 3 axes, got ", attributes.output_shape);
  g.rank = static_cast<int>(rank);

  const auto copy = [&](const char* name, const Dims& values, int64_t low, int64_t high, int* out) {
    Require(values.size() == rank, name, " must have ", rank, " values, one per axis, got ", values);
    CopyAxes(name, values, 0, g.rank, low, high, out);
  };
  ReadFilters(attributes, g.rank, g.filters);
  int boundary[kMaxRank], never_negative[kMaxRank];
  copy("output_shape", attributes.output_shape, 0, kMaxPixels, g.output_shape);
  copy("kernel_shape", attributes.kernel_shape, 1, kMaxColumn, g.kernel_shape);
  copy("strides", attributes.strides, 0, kMaxCoordinate, g.strides);
  copy("pad_low", attributes.pad_low, -kMaxCoordinate, kMaxCoordinate, g.pad_low);
  copy("dilation", attributes.dilation, 0, kMaxCoordinate, g.dilation);
  copy("boundary", attributes.boundary, 0, static_cast<int>(Boundary::kSymmetric), boundary);
  copy("never_negative", attributes.never_negative, 0, 1, never_negative);
  g.output_pixels = Product("output_shape", g.output_shape, g.rank, kMaxPixels);
  g.taps = Product("kernel_shape", g.kernel_shape, g.rank, kMaxColumn);
  for (int axis = 0; axis < g.rank; ++axis) {
    g.boundary[axis] = static_cast<Boundary>(boundary[axis]);
    g.filters[axis].never_negative = never_negative[axis];
    const int64_t reach = std::max<int64_t>(g.output_shape[axis] - 1, 0) * g.strides[axis] + std::abs(g.pad_low[axis]) +
                          int64_t{g.kernel_shape[axis] - 1} * g.dilation[axis];
    Require(reach <= kMaxCoordinate, "the window must stay within ", kMaxCoordinate, " pixels, but reaches ", reach);
  }

  const size_t levels = attributes.levels.size() / rank;
  Require(attributes.levels.size() % rank == 0 && 1 <= levels && levels <= kMaxLevels, "levels must hold 1 to ",
          kMaxLevels, " shapes of ", rank, " axes, got ", attributes.levels);
  g.level_count = static_cast<int>(levels);
  const auto require_shares = [&](bool condition) {
    Require(condition, "level_taps must share the ", g.taps, " taps among ", levels, " levels, got ",
            attributes.level_taps);
  };
  require_shares(attributes.level_taps.size() == levels);
  int taps = 0;
  for (size_t i = 0; i < levels; ++i) {
    Level& level = g.levels[i];
    CopyAxes("levels", attributes.levels, i * rank, g.rank, 1, kMaxCoordinate, level.shape);
    level.first_pixel = g.input_pixels;
    g.input_pixels += Product("levels", level.shape, g.rank, kMaxPixels - g.input_pixels);
    require_shares(1 <= attributes.level_taps[i] && attributes.level_taps[i] <= g.taps - taps);
    level.first_tap = taps;
    taps += static_cast<int>(attributes.level_taps[i]);
  }
  require_shares(taps == g.taps);
  return g;
}

}  // namespace jax_deform
