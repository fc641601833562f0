// The calls of the three passes on BSR values in place, for live layers and experts.
#pragma once

#include "maskforge/live_linear.h"
#include "problem/call.h"
#include "runtime/layers/operand_checks.h"

namespace maskforge {

class Operation;

// Each checks the operands of its pass's operation. It gives no call if there is nothing to do.
std::optional<Call> pass_call(const Operation& operation, const ForwardOperands& operands,
                              const OperandChecks& check);
std::optional<Call> pass_call(const Operation& operation, const InputGradientOperands& operands,
                              const OperandChecks& check);
std::optional<Call> pass_call(const Operation& operation, const WeightGradientOperands& operands,
                              const OperandChecks& check);

}  // namespace maskforge
