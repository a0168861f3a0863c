#include "cpu/problem.h"

namespace jax_deform::cpu {
namespace {

Problem Bind(const Geometry& geometry, const Buffers& b, Options options, bool forward) {
  const SamplingBuffers& s = b.sampling;
  Require(s.offset || (b.kernel.dims.size() >= 3 && !s.mask && geometry.level_count == 1),
          "a call without an offset is a plain convolution: it needs a kernel, and has no mask or levels");
  const size_t batch_rank = s.offset ? BatchRank(geometry, s.offset) : b.kernel.dims.size() - 3;
  const Batch batch(batch_rank, {&s.x, &s.dx, &s.offset, &s.mask, &b.kernel, &b.bias, &b.y}, b.kernel);
  const Sampling sampling = BindSampling(geometry, batch, s);
  const int channels = sampling.channels;
  const int64_t features = b.kernel ? b.kernel.FromEnd(1) : channels, width = b.kernel ? b.kernel.FromEnd(2) : channels;
  Require(width >= 1 && channels % width == 0 && features >= 1 && features <= kMaxColumn / geometry.taps &&
              features % (channels / width) == 0,
          "kernel must split ", channels, " channels and its outputs into equal groups, got ", b.kernel.dims);
  Require(b.kernel || !b.bias, "a bias needs a kernel");
  Require(static_cast<bool>(b.y), b.y.name, " must be present");
  RequireGradientOf(b.kernel, b.dkernel);
  RequireGradientOf(b.bias, b.dbias);

  const Dtype data = s.x ? s.x.dtype : s.dx.dtype;
  const bool all_bfloat16 =
      (!s.x || data == Dtype::kBFloat16) && b.kernel.dtype == Dtype::kBFloat16 && b.y.dtype == Dtype::kBFloat16;
  const Sizes sizes{data == Dtype::kFloat64,
                    options.may_round_samples && all_bfloat16,
                    geometry.rank,
                    geometry.taps,
                    channels,
                    sampling.groups,
                    static_cast<int>(features),
                    b.kernel ? static_cast<int>(channels / width) : 0,
                    batch.size() * geometry.output_pixels};
  const Dims kernel{geometry.taps, width, features};
  Dims y(geometry.output_shape, geometry.output_shape + geometry.rank);
  y.push_back(features);
  return {sampling,
          sizes,
          batch.run_length(),
          batch.Bind(b.kernel, kernel),
          batch.Bind(b.bias, {features}),
          forward ? batch.BindUnshared(b.y, y) : batch.Bind(b.y, y),
          batch.Bind(b.dkernel, kernel),
          batch.Bind(b.dbias, {features}),
          options,
          forward};
}

}  // namespace

Results Problem::results() const {
  const auto bit = [](const Operand& operand, Results result) { return operand ? result : 0; };
  return forward
             ? kY
             : bit(dx, kDx) | bit(doffset, kDoffset) | bit(dmask, kDmask) | bit(dkernel, kDkernel) | bit(dbias, kDbias);
}

Problem Problem::Only(Results results) const {
  Problem part = *this;
  if (!(results & kDx)) part.dx = {};
  if (!(results & kDoffset)) part.doffset = {};
  if (!(results & kDmask)) part.dmask = {};
  if (!(results & kDkernel)) part.dkernel = {};
  if (!(results & kDbias)) part.dbias = {};
  return part;
}

Problem ForwardProblem(const Geometry& geometry, const Buffers& buffers, Options options) {
  return Bind(geometry, buffers, options, true);
}

Problem BackwardProblem(const Geometry& geometry, const Buffers& buffers, Options options) {
  const Problem p = Bind(geometry, buffers, options, false);
  Require(p.x || !p.dkernel, "x is needed unless dx alone is wanted");
  const Dtype sums = p.sizes.float64 ? Dtype::kFloat64 : Dtype::kFloat32;
  const auto require_sums = [&](const Buffer& gradient, bool summed) {
    Require(!gradient || !summed || gradient.dtype == sums, gradient.name, " is a sum, so it must be ", sums, ", got ",
            gradient.dtype);
  };
  require_sums(buffers.sampling.dx, p.dx.examples != p.images);
  require_sums(buffers.sampling.doffset, p.doffset.shared);
  require_sums(buffers.sampling.dmask, p.dmask.shared);
  require_sums(buffers.dkernel, true);
  require_sums(buffers.dbias, true);
  return p;
}

}  // namespace jax_deform::cpu
