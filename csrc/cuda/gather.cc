#include "cuda/gather.h"

namespace jax_deform::cuda {
namespace {

// Broadcasting lets small buffers describe any amount of work. This keeps counts of samples and of bytes in 64 bits.
constexpr int64_t kMaxSamples = int64_t{1} << 48;

// `plane` is the buffer without its axis of planes.
Columns BindColumns(const Sampling& sampling, const Batch& batch, const Buffer& plane, int64_t planes,
                    size_t shard_rank) {
  const Geometry& geometry = sampling.geometry;
  const int64_t taps = plane.FromEnd(2), width = plane.FromEnd(1);
  Require(taps == 1 || taps == geometry.taps, plane.name, " must have 1 or ", geometry.taps, " taps, got ", taps);
  Require(taps == 1 || geometry.support() <= 2, plane.name, " must have 1 tap for a filter of over 2 pixels, got ",
          taps);
  Require(planes >= 1 && sampling.channels % planes == 0 && width == sampling.channels / planes, plane.name,
          " must hold ", sampling.channels, " channels, got ", planes, " planes of ", width);
  Dims example(geometry.output_shape, geometry.output_shape + geometry.rank);
  example.insert(example.end(), {taps, width});

  Columns columns{batch.Bind(plane, example), static_cast<int>(planes), static_cast<int>(taps), static_cast<int>(width),
                  0};
  columns.examples_per_shard = columns.examples;
  for (size_t axis = 0; axis < shard_rank && columns.examples > 0; ++axis) {
    columns.examples_per_shard /= plane.dims[axis];
  }
  return columns;
}

PerPixelOperand BindPerSample(const Gather& gather, const Batch& batch, const Buffer& gradient, const Dims& point) {
  const PerPixelOperand operand = batch.BindPerPixel(gradient, gather.geometry, point);
  Require(!operand.shared, gradient.name, " must have an element for every sample, got ", gradient.dims);
  return operand;
}

Gather BindGather(const Geometry& geometry, const SamplingBuffers& buffers, Buffer plane, Placement placement) {
  const size_t batch_rank = BatchRank(geometry, buffers.offset), shard_rank = placement.shard_rank;
  Require(shard_rank <= batch_rank, "origin must have at most ", batch_rank, " shard axes, got ", shard_rank);
  Require(plane && plane.dims.size() == batch_rank + geometry.rank + 3, plane.name,
          " must be (*shards, planes, *batch, *out, taps, width), got ", plane.dtype, " ", plane.dims);
  const int64_t planes = plane.dims[shard_rank];
  plane.dims.erase(plane.dims.begin() + shard_rank);

  const auto& [x, offset, mask, dx, doffset, dmask] = buffers;
  Require(!x || x.dtype == plane.dtype, plane.name, " must have the dtype of x, ", x.dtype, ", got ", plane.dtype);
  Require(x || !(doffset || dmask), "x is needed for the gradients of offset and mask");

  const Batch batch(batch_rank, {&x, &offset, &mask, &dx, &plane});
  const Sampling sampling = BindSampling(geometry, batch, {x, offset, mask, dx, {}, {}});
  Gather gather{sampling, BindColumns(sampling, batch, plane, planes, shard_rank), placement.origin, {}, {}, {}};
  gather.doffset = BindPerSample(gather, batch, doffset, {gather.groups, geometry.taps, geometry.rank});
  gather.dmask = BindPerSample(gather, batch, dmask, {gather.groups, geometry.taps});
  Require(gather.images * geometry.output_pixels <= kMaxSamples / gather.samples_per_pixel(),
          "the batch must have at most ", kMaxSamples, " samples");
  return gather;
}

// A column can replace its cotangent only if no other sample reads that.
Operand BindColumnsOut(const Gather& gather, const BackwardBuffers& buffers) {
  const Buffer &columns = buffers.columns, &cotangent = buffers.cotangent;
  Require(columns.dtype == cotangent.dtype && columns.dims == cotangent.dims,
          "columns must have the dtype and shape of the cotangent, ", cotangent.dtype, " ", cotangent.dims, ", got ",
          columns.dtype, " ", columns.dims);
  Require(gather.x && gather.parts() == 1, "columns need x, and a filter of at most 2 pixels");
  Require(gather.columns.examples == gather.images && gather.columns.taps == gather.geometry.taps,
          "columns need a cotangent for every sample, got ", cotangent.dims);
  Operand operand = gather.columns;
  operand.data = columns.data;
  return operand;
}

}  // namespace

Gather BindForward(const Geometry& geometry, const SamplingBuffers& buffers, const Buffer& columns,
                   Placement placement) {
  const Gather gather = BindGather(geometry, buffers, columns, placement);
  Require(gather.columns.examples == gather.images, "columns must have the whole batch of ", gather.images,
          " images, got ", gather.columns.examples);
  return gather;
}

Gather BindBackward(const Geometry& geometry, const BackwardBuffers& buffers, Placement placement,
                    BackwardOptions options) {
  Gather gather = BindGather(geometry, buffers, buffers.cotangent, placement);
  if (const Buffer &so_far = buffers.dx_so_far, &dx = buffers.dx; so_far) {
    Require(so_far.dtype == dx.dtype && so_far.dims == dx.dims, "dx_so_far must have the dtype and shape of dx, ",
            dx.dtype, " ", dx.dims, ", got ", so_far.dtype, " ", so_far.dims);
    gather.dx_so_far = gather.dx;
    gather.dx_so_far.data = so_far.data;
  }
  if (buffers.columns) gather.columns_out = BindColumnsOut(gather, buffers);
  Require(options.slabs >= 1 && options.slabs <= kMaxPixels, "slabs must lie between 1 and ", kMaxPixels, ", got ",
          options.slabs);
  gather.options = options;

  const Dtype dtype = gather.columns.dtype, sums = Accumulation(dtype);
  Require(!gather.dx || gather.dx.dtype == sums || (gather.dx.dtype == dtype && !gather.dx_so_far), "dx must be ", sums,
          ", or have the cotangent's dtype if there is no dx_so_far, got ", gather.dx.dtype);
  return gather;
}

}  // namespace jax_deform::cuda
