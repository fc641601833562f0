// The kernel of the family `tile`. A task transposes a panel of tokens into scratch memory, so that
// vectors run along the tokens and any block shape fills them. It keeps the accumulators of one
// strip in registers and broadcasts each weight, and transposes finished groups of rows back.
#pragma once

#include "generator/linear_family.h"

namespace maskforge::cpu {

// Whether squares of Y can be written straight from their transposes, and not through a buffer.
bool can_write_directly(const LinearProblem& problem);

Plan tile_plan(const LinearProblem& problem, const Config& config, Binding binding);

}  // namespace maskforge::cpu
