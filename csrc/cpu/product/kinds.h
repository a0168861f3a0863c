// The kinds of product, and what MakeProduct needs to choose among them.
#pragma once

#include "cpu/product/product.h"

namespace jax_deform::cpu {

template <class T>
std::unique_ptr<Product<T>> MakeMatrixProduct(const Sizes& sizes, const Routines<T>& routines);
template <class T>
std::unique_ptr<Product<T>> MakeChannelProduct(const Sizes& sizes, const Routines<T>& routines);
std::unique_ptr<Product<float>> MakePairedProduct(const Sizes& sizes, const Routines<float>& routines, bool backward);

// The paired product is built on this matrix product, whose `sizes` count pairs of elements along the summed axis.
std::unique_ptr<Product<float>> MakeMatrixProductOfPairs(const Sizes& sizes, const Routines<float>& routines);

// Whether bfloat16 products can take the place of a matrix product, and are quicker.
bool RepaysPairing(const Sizes& sizes, bool backward);

// About how many cycles each kind takes for one pixel, on vectors of `lanes` elements.
double MatrixProductCost(const Sizes& sizes, int lanes, bool backward);
double ChannelProductCost(const Sizes& sizes, int lanes, bool backward);

}  // namespace jax_deform::cpu
