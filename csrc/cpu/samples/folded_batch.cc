#include "cpu/samples/folded_batch.h"

#include <algorithm>

namespace jax_deform::cpu {
namespace {

// Whether consecutive images use different examples.
bool Varies(const Operand& operand) {
  return operand.term_count > 0 && operand.terms[operand.term_count - 1].divisor == 1;
}

// How many consecutive images either all use one example of the operand, or use consecutive examples. This is always a
// product of the batch's last axes, so the shortest such length of any operand divides the others.
int64_t RunLength(const Operand& operand, int64_t images) {
  if (operand.term_count == 0) return images;
  const Operand::Term& last = operand.terms[operand.term_count - 1];
  return last.divisor > 1 ? last.divisor : last.stride == 1 ? last.size : 1;
}

void Fold(Operand& operand, int64_t factor) {
  const bool varies = Varies(operand);
  for (int i = 0; i < operand.term_count - varies; ++i) {
    operand.terms[i].divisor /= factor;
    if (varies) operand.terms[i].stride /= factor;
  }
  if (!varies) return;
  operand.terms[operand.term_count - 1].size /= factor;
  operand.examples /= factor, operand.example_size *= factor;
}

}  // namespace

Problem FoldBatch(const Problem& problem) {
  Problem p = problem;
  Geometry& g = p.geometry;
  const auto constants = {&p.x, &p.dx, &p.kernel, &p.dkernel, &p.bias, &p.dbias};
  const auto per_pixel = {&p.offset, &p.doffset, &p.mask, &p.dmask};
  const bool single = g.output_shape[0] == 1;
  if (!Varies(p.y) || !(single || g.strides[0] == 0)) return problem;
  int64_t factor = RunLength(p.y, p.images);
  for (const Operand* operand : constants) {
    if (Varies(*operand)) return problem;
    factor = std::min(factor, RunLength(*operand, p.images));
  }
  for (const PerPixelOperand* operand : per_pixel) {
    if (!single && Varies(*operand) != (operand->pixel_strides[0] != 0)) return problem;
    factor = std::min(factor, RunLength(*operand, p.images));
  }
  if (factor == 1 || factor * g.output_pixels > kMaxPixels) return problem;

  for (PerPixelOperand* operand : per_pixel) {
    if (single && Varies(*operand)) operand->pixel_strides[0] = operand->example_size;
    Fold(*operand, factor);
  }
  for (Operand* operand : constants) Fold(*operand, factor);
  Fold(p.y, factor);
  g.strides[0] = 0, g.output_shape[0] *= static_cast<int>(factor), g.output_pixels *= static_cast<int>(factor);
  p.images /= factor, p.run_length /= factor;
  return p;
}

}  // namespace jax_deform::cpu
