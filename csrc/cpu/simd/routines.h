// The inner loops that all algorithms share. `T` is the type in which sums are taken: double for float64 data, and
// float for any other.
#pragma once

#include "cpu/simd/conversion_routines.h"
#include "cpu/simd/instruction_set.h"
#include "cpu/simd/product_routines.h"

namespace jax_deform::cpu {

// A table for each type of sums.
template <template <class> class Table>
struct ForBothTypes {
  Table<float> float32;
  Table<double> float64;

  template <class T>
  const Table<T>& Of() const {
    if constexpr (sizeof(T) == sizeof(float)) {
      return float32;
    } else {
      return float64;
    }
  }
};

JD_DECLARE_LOOPS(ForBothTypes<ConversionRoutines>, kConversionRoutines);
JD_DECLARE_LOOPS(ForBothTypes<ProductRoutines>, kProductRoutines);

template <class T>
struct Routines {
  const InstructionSet& instructions;
  const ConversionRoutines<T>& conversions = kConversionRoutines[instructions.vector_set]->Of<T>();
  const ProductRoutines<T>& products = kProductRoutines[instructions.vector_set]->Of<T>();
};

}  // namespace jax_deform::cpu
