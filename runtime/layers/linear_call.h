#pragma once

#include "maskforge/linear.h"
#include "problem/ops/linear.h"
#include "runtime/engine/kernel_set.h"
#include "runtime/layers/operand_checks.h"

namespace maskforge {

// Checks a launch's operands, and fills in all of the call but the weights and the workspace.
Call linear_call(const Linear& operation, const LinearOperands& operands,
                 const OperandChecks& check);

// What the kernels need at batches up to the given one, or else the largest tuning point.
i64 workspace_up_to(const KernelSet& kernels, std::optional<i64> batch);

}  // namespace maskforge
