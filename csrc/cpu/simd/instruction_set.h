// The inner loops are compiled once for each vector set, such as AVX2, from the files named *.simd.cc. An instruction
// set is a vector set and any optional instructions on top. Everything else is compiled once, and calls the loops
// through tables of function pointers. The tables are constants, so loading the library runs no instruction that the
// CPU may lack.
#pragma once

#include <vector>

// Declares a table that a *.simd.cc file defines in the namespace JD_VECTOR_SET, and `name`, an array of each vector
// set's copy. CMakeLists.txt gives the vector sets' compiler flags.
#ifdef __x86_64__
#define JD_DECLARE_LOOPS(Table, name)  \
  JD_DECLARE_IN(baseline, Table, name) \
  JD_DECLARE_IN(avx2, Table, name)     \
  JD_DECLARE_IN(avx512, Table, name)   \
  inline constexpr const Table* name[] = {&baseline::name, &avx2::name, &avx512::name}
#else
#define JD_DECLARE_LOOPS(Table, name)  \
  JD_DECLARE_IN(baseline, Table, name) \
  inline constexpr const Table* name[] = {&baseline::name}
#endif
#define JD_DECLARE_IN(vector_set, Table, name) \
  namespace vector_set {                       \
  extern const Table name;                     \
  }

namespace jax_deform::cpu {

struct PairRoutines;

struct InstructionSet {
  const char* name;
  int vector_set;             // the index into the arrays of JD_DECLARE_LOOPS
  const PairRoutines* pairs;  // the bfloat16 products, or null
  bool (*suits_this_cpu)();
};

// The instruction sets in this build, from the lowest up, whether or not this CPU has them.
const std::vector<InstructionSet>& BuiltInstructionSets();

// The best instruction set that this CPU has, or a lower one if the environment variable JAX_DEFORM_ISA names it. It is
// chosen once for the process.
const InstructionSet& ChosenInstructionSet();

}  // namespace jax_deform::cpu
