// The kernel of the family `tile`. A task transposes a panel of tokens into scratch memory, so that
// vectors run along the tokens and any block shape fills them. It keeps the sums of one strip in
// registers and broadcasts each weight, and transposes finished groups of rows back.
#pragma once

#include "generator/linear_family.h"

namespace maskforge::cpu {

Plan tile_plan(const LinearProblem& problem, const Config& config, Binding binding);

}  // namespace maskforge::cpu
