// Compiled once for each instruction set, with JD_INSTRUCTION_SET and JD_VECTOR_BYTES defined by the build.
#include "cpu/routines.h"

#include "cpu/simd/convert.h"
#include "cpu/simd/locate.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/sample.h"

#define JD_QUOTE_TOKEN(token) #token
#define JD_QUOTE(macro) JD_QUOTE_TOKEN(macro)

namespace jax_deform::cpu {
namespace {

template <class T>
constexpr Routines<T> MakeRoutines() {
  // A panel takes 16 KB, half the L1 cache. AVX-512's is twice that, since shorter blocks cost more in stores.
  constexpr int kPanelDepth = JD_VECTOR_BYTES == 64 ? 128 : 256;
  return {
      kLanes<T>, kPanelVectors * kLanes<T>, kPanelDepth, Read<T>,          Write<T>,        LocatePoints<T>, Weigh<T>,
      Sample<T>, Differentiate<T>,          Scatter<T>,  MultiplyPanel<T>, MultiplyLanes<T>};
}

}  // namespace

namespace JD_INSTRUCTION_SET {
extern const InstructionSet kInstructionSet;
constexpr InstructionSet kInstructionSet{JD_QUOTE(JD_INSTRUCTION_SET), MakeRoutines<float>(), MakeRoutines<double>()};
}  // namespace JD_INSTRUCTION_SET

}  // namespace jax_deform::cpu
