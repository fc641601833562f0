#pragma once

#include "maskforge/linear.h"
#include "problem/linear.h"
#include "runtime/operand_checks.h"

namespace maskforge {

// Checks a launch's operands, and fills in all of the call but the weights and the workspace.
Call linear_call(const Linear& operation, const LinearOperands& operands,
                 const OperandChecks& check);

}  // namespace maskforge
