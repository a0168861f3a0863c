#include "cpu/pooling.h"

namespace jax_deform::cpu {
namespace {

int Number(const char* name, const Dims& values, size_t count, size_t index, int64_t low, int64_t high) {
  Require(values.size() == count && low <= values[index] && values[index] <= high, name, " must be ", count,
          " numbers between ", low, " and ", high, ", got ", values);
  return static_cast<int>(values[index]);
}

}  // namespace

Pooling BindPooling(const Geometry& g, const PoolAttributes& attributes, const PoolBuffers& b) {
  Require(g.rank == 2 && g.level_count == 1 && g.taps == 1 && g.output_shape[0] == 1 &&
              g.filters[0].LinearOrder() >= 0 && g.filters[1].LinearOrder() >= 0,
          "pooling needs one row of bins, each with one linear tap on one 2-D level");
  Require(b.y ? b.x && !b.cotangent && !b.dx && !b.doffset && !b.dmask : bool(b.cotangent),
          "pooling makes either y from x, or gradients from a cotangent");
  Require(b.x || (b.dx && !b.doffset && !b.dmask), "x is needed unless dx alone is wanted");
  if (b.x) RequireGradientOf(b.x, b.dx);

  Pooling p{};
  p.planes = Number("planes", attributes.planes, 1, 0, 1, kMaxPixels / g.input_pixels);
  for (int axis = 0; axis < 2; ++axis) {
    p.shape[axis] = g.levels[0].shape[axis];
    p.samples[axis] = Number("samples", attributes.samples, 2, axis, 1, kMaxCoordinate);
    p.box_bins[axis] = Number("box_bins", attributes.box_bins, 2, axis, 1, kMaxPixels);
    p.in_size[axis] = Number("in_size", attributes.in_size, 2, axis, 0, 1);
    p.differentiated[axis] = g.filters[axis].LinearOrder() == 1;
  }
  p.margin = 0.5 * Number("margin_halves", attributes.margin_halves, 1, 0, 0, 2);
  p.mean_of_kept = Number("mean_of_kept", attributes.mean_of_kept, 1, 0, 0, 1);
  p.channels_first = Number("channels_first", attributes.channels_first, 1, 0, 0, 1);

  const Buffer &image = b.x ? b.x : b.dx, &result = b.y ? b.y : b.cotangent;
  const int64_t channels = image.FromEnd(p.channels_first ? 3 : 1), groups = b.offset.FromEnd(3);
  Require(1 <= channels && channels <= kMaxColumn && groups >= 1 && channels % groups == 0,
          "the offset groups must divide 1 to ", kMaxColumn, " channels, got ", groups, " and ", channels);
  p.bins = g.output_pixels, p.channels = static_cast<int>(channels), p.groups = static_cast<int>(groups);

  const Dtype sums = Accumulation(result.dtype);
  p.float64 = sums == Dtype::kFloat64;
  Require(!b.x || b.x.dtype == result.dtype, result.name, " must have the dtype of x, ", b.x.dtype);
  Require(b.grid && b.grid.dtype == b.offset.dtype && Accumulation(b.grid.dtype) == b.grid.dtype,
          "offset and grid must both be float32 or float64, got ", b.offset.dtype, " and ", b.grid.dtype);
  for (const Buffer* buffer : {&b.mask, &b.dx, &b.doffset, &b.dmask}) {
    Require(!*buffer || buffer->dtype == sums, buffer->name, " must be ", sums, ", got ", buffer->dtype);
  }

  const Batch batch(BatchRank(g, b.offset), {&image, &b.offset, &b.mask, &b.grid, &result}, image);
  Dims pixels{int64_t{p.planes} * g.input_pixels, channels}, bins{1, p.bins, channels};
  if (p.channels_first) {
    Require(p.bins % (int64_t{p.box_bins[0]} * p.box_bins[1]) == 0, "pooling with channels first needs whole boxes");
    pixels = {p.planes, channels, p.shape[0], p.shape[1]};
    bins = {p.bins / p.bins_per_box(), channels, p.box_bins[0], p.box_bins[1]};
  }
  const Dims offsets{1, p.bins, groups, 1, 2}, masks{1, p.bins, groups, 1};
  p.images = batch.size(), p.images_per_example = batch.run_length();
  p.x = batch.Bind(b.x, pixels), p.dx = batch.Bind(b.dx, pixels);
  p.offset = batch.Bind(b.offset, offsets), p.mask = batch.Bind(b.mask, masks);
  p.grid = batch.Bind(b.grid, {1, p.bins, kGridFields}), p.cotangent = batch.Bind(b.cotangent, bins);
  if (b.y) p.y = batch.BindUnshared(b.y, bins);
  if (b.doffset) p.doffset = batch.BindUnshared(b.doffset, offsets);
  if (b.dmask) p.dmask = batch.BindUnshared(b.dmask, masks);
  return p;
}

}  // namespace jax_deform::cpu
