// The forward pass for any call. Each corner of a sample has an address of its own, so any boundary and any value will
// do.
#include "cpu/pass.h"
#include "cpu/samples/forward_tiles.h"

namespace jax_deform::cpu {
namespace {

template <class T>
class Sampler {
 public:
  static constexpr bool kNeedsFiniteResults = false;
  using Scratch = Points<T>;

  Sampler(const Problem& problem, const Routines<T>& routines, Arena& arena)
      : p_(problem), routines_(routines), locator_(p_, routines, arena) {}

  int block_pixels() const { return locator_.block_pixels(); }
  Scratch Take(Arena& arena) const { return locator_.TakePoints(arena, false); }
  void Prepare(Index, Index) const { locator_.Prepare(); }

  bool Sample(const Span& span, Points<T>& points, Columns<T> out) const {
    const int64_t begin = span.image * p_.geometry.output_pixels + span.first;
    locator_.blocks().ForEach(begin, begin + span.count, [&](const Block& block) {
      locator_.Find(block, points);
      routines_.sampling.sample(points, locator_.channels(), locator_.ImageOf(block),
                                {out.data + block.row * out.pixel_stride, out.pixel_stride, out.tap_stride});
    });
    return true;
  }

 private:
  const Problem& p_;
  const Routines<T> routines_;
  const Locator<T> locator_;
};

Results Takes(const Problem&, const InstructionSet&) { return kY; }

}  // namespace

extern constexpr Pass kGeneralForward =
    PassOf<ForwardTiles<float, Sampler<float>>, ForwardTiles<double, Sampler<double>>>::Named("general", Takes);

}  // namespace jax_deform::cpu
