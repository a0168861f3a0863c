#include "cpu/simd/instruction_set.h"

#include <strings.h>

#include <cstdlib>

#include "common/check.h"

namespace jax_deform::cpu {

JD_DECLARE_IN(avx512, PairRoutines, kPairRoutines)

namespace {

#ifdef __x86_64__
// Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
bool HasAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

#ifdef JD_EMULATED_AVX512
constexpr auto HasAvx512 = HasAvx2, HasQuickBFloat16 = HasAvx2;
#else
bool HasAvx512() {
  return HasAvx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
}

// Intel's bfloat16 dot products are slower than its float32 multiply-adds.
bool HasQuickBFloat16() { return HasAvx512() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }
#endif
#endif

const InstructionSet& Choose() {
  const char* variable = std::getenv("JAX_DEFORM_ISA");
  const char* highest = variable ? variable : "";
  const InstructionSet* best = nullptr;
  std::string names;
  for (const InstructionSet& set : BuiltInstructionSets()) {
    if (set.suits_this_cpu()) best = &set;
    if (strcasecmp(set.name, highest) == 0) return *best;
    names += (names.empty() ? "" : &set == &BuiltInstructionSets().back() ? " or " : ", ") + std::string(set.name);
  }
  Require(*highest == '\0', "JAX_DEFORM_ISA must be ", names, ", got '", highest, "'");
  return *best;
}

}  // namespace

const std::vector<InstructionSet>& BuiltInstructionSets() {
  static const std::vector<InstructionSet> built{
      {"baseline", 0, nullptr, [] { return true; }},
#ifdef __x86_64__
      {"avx2", 1, nullptr, HasAvx2},
      {"avx512", 2, nullptr, HasAvx512},
      {"avx512_bf16", 2, &avx512::kPairRoutines, HasQuickBFloat16},
#endif
  };
  return built;
}

const InstructionSet& ChosenInstructionSet() {
  static const InstructionSet& chosen = Choose();
  return chosen;
}

}  // namespace jax_deform::cpu
