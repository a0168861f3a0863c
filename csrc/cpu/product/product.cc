#include "cpu/product/kinds.h"

namespace jax_deform::cpu {

template <class T>
std::unique_ptr<Product<T>> MakeProduct(const Sizes& sizes, const Routines<T>& routines, bool backward, int channels) {
  if (!sizes.has_kernel()) return nullptr;
  Sizes part = sizes;
  if (channels) part.channels = channels;
  const int lanes = routines.products.lanes;
  if (ChannelProductCost(sizes, lanes, backward) < MatrixProductCost(sizes, lanes, backward))
    return MakeChannelProduct(part, routines);
  if constexpr (std::is_same_v<T, float>) {
    if (sizes.bfloat16_products && routines.instructions.pairs && RepaysPairing(sizes, backward))
      return MakePairedProduct(part, routines, backward);
  }
  return MakeMatrixProduct(part, routines);
}

template std::unique_ptr<Product<float>> MakeProduct(const Sizes&, const Routines<float>&, bool, int);
template std::unique_ptr<Product<double>> MakeProduct(const Sizes&, const Routines<double>&, bool, int);

}  // namespace jax_deform::cpu
