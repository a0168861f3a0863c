#include "cpu/simd/multiply.h"
#include "cpu/simd/routines.h"

namespace jax_deform::cpu::JD_VECTOR_SET {

constexpr ForBothTypes<ProductRoutines> kProductRoutines{kProducts<float>, kProducts<double>};

}  // namespace jax_deform::cpu::JD_VECTOR_SET
