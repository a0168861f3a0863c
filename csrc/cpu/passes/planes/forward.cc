// The forward pass for narrow groups. The general pass takes over if this one gives up, and gives the same bits, but
// for the sign of a zero that underflowed.
//
// It reads the planes where they lie. Copies that several cores share were slower, since half of each copy is then in
// another core's cache.
#include "cpu/passes/planes/cell_locator.h"
#include "cpu/passes/planes/frontier.h"
#include "cpu/samples/forward_tiles.h"

namespace jax_deform::cpu {
namespace planes {
namespace {

class Sampler {
 public:
  static constexpr bool kNeedsFiniteResults = true;
  using Scratch = CellLocator::Scratch;

  Sampler(const Problem& problem, const Routines<float>& routines, Arena& arena)
      : p_(problem),
        part_groups_(PartGroups(p_, p_.groups)),
        locator_(p_, routines, Planes(p_, false), part_groups_, arena),
        frontier_(p_.geometry, p_.channels * SizeOf(p_.x.dtype)) {}

  int block_pixels() const { return locator_.block_pixels(); }
  Scratch Take(Arena& arena) const { return locator_.Take(arena); }
  void Prepare(Index pixel_stride, Index tap_stride) const { locator_.Prepare(pixel_stride, tap_stride); }

  bool Sample(const Span& span, const Scratch& scratch, Columns<float> out) const {
    const int64_t begin = span.image * p_.geometry.output_pixels + span.first, image = p_.x.Start(span.image);
    bool finite = true;
    for (int group = 0; group < p_.groups; group += part_groups_) {
      const int channel = group * p_.group_width();
      locator_.blocks().ForEach(begin, begin + span.count, [&](const Block& block) {
        frontier_.Fetch<false>(block, p_.x.At(image + channel), p_.x.dtype, part_groups_ * p_.group_width(),
                               p_.channels);
        const auto cells = locator_.Find(block, group, false, scratch);
        if (!cells) return void(finite = false);
        locator_.loops().sample(*cells, p_.x.dtype, p_.x.At(image + channel), out.tap_stride ? 1 : p_.geometry.taps,
                                out.data + block.row * out.pixel_stride + channel);
      });
    }
    return finite;
  }

 private:
  const Problem& p_;
  const int part_groups_;
  const CellLocator locator_;
  const Frontier frontier_;
};

Results Takes(const Problem& problem, const InstructionSet&) { return SuitsLoops(problem) ? kY : 0; }

}  // namespace
}  // namespace planes

extern constexpr Pass kPlanesForward = PassOf<ForwardTiles<float, planes::Sampler>>::Named("planes", planes::Takes);

}  // namespace jax_deform::cpu
