#include "cpu/simd/convert.h"

namespace jax_deform::cpu::JD_VECTOR_SET {
namespace {

template <class T>
constexpr ConversionRoutines<T> kConversions{Read<T>, Write<T>, ReadRows<T>, WriteRows<T>, AreModerate<T>};

}  // namespace

constexpr ForBothTypes<ConversionRoutines> kConversionRoutines{kConversions<float>, kConversions<double>};

}  // namespace jax_deform::cpu::JD_VECTOR_SET
