#pragma once

#include <vector>

#include "cpu/routines.h"

namespace jax_deform::cpu {

// Those in this build, whether or not this CPU has them, from the lowest up.
const std::vector<const InstructionSet*>& BuiltInstructionSets();

// The best that this CPU has, or a lower one if the environment variable JAX_DEFORM_ISA names it. Chosen once.
const InstructionSet& ChosenInstructionSet();

}  // namespace jax_deform::cpu
