#include "cpu/simd/convert.h"
#include "cpu/simd/locate.h"
#include "cpu/simd/sample.h"
#include "cpu/simd/scatter.h"

namespace jax_deform::cpu::JD_VECTOR_SET {
namespace {

template <class T>
constexpr SamplingRoutines<T> kSampling{Read<T>,      Write<T>,         ReadRows<T>,     WriteRows<T>,
                                        AreFinite<T>, Split<T>,         LocatePoints<T>, Weigh<T>,
                                        Sample<T>,    Differentiate<T>, Scatter<T>};

}  // namespace

constexpr ForBothTypes<SamplingRoutines> kSamplingRoutines{kSampling<float>, kSampling<double>};

}  // namespace jax_deform::cpu::JD_VECTOR_SET
