// The bfloat16 products, which need an instruction beyond their vector set's.
#include "cpu/simd/multiply.h"
#include "cpu/simd/pairs.h"

namespace jax_deform::cpu::JD_VECTOR_SET {

extern constexpr PairRoutines kPairRoutines{kProducts<float, DotStep>, PairColumns, PairRows};

}  // namespace jax_deform::cpu::JD_VECTOR_SET
