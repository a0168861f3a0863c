#include "cpu/product/kinds.h"

namespace jax_deform::cpu {

template <class T>
std::unique_ptr<Product<T>> MakeProduct(const Sizes& sizes, const Routines<T>& routines, bool backward) {
  if (!sizes.has_kernel()) return nullptr;
  const int lanes = routines.products.lanes;
  if (ChannelProductCost(sizes, lanes, backward) < MatrixProductCost(sizes, lanes, backward))
    return MakeChannelProduct(sizes, routines);
  if constexpr (std::is_same_v<T, float>) {
    if (sizes.bfloat16_products && routines.instructions.pairs && RepaysPairing(sizes, backward))
      return MakePairedProduct(sizes, routines, backward);
  }
  return MakeMatrixProduct(sizes, routines);
}

template std::unique_ptr<Product<float>> MakeProduct(const Sizes&, const Routines<float>&, bool);
template std::unique_ptr<Product<double>> MakeProduct(const Sizes&, const Routines<double>&, bool);

}  // namespace jax_deform::cpu
