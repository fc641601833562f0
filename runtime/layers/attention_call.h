// From the operands of the public API to a checked Call.
#pragma once

#include "maskforge/attention.h"
#include "problem/ops/attention.h"
#include "runtime/layers/operand_checks.h"

namespace maskforge {

// A call with only the sizes, which decide the workspace.
Call attention_sizes(const Attention& operation, const AttentionBatch& batch);

// Each pass takes what concerns it. Nothing is returned if there is nothing to write.
std::optional<Call> attention_call(const Attention& operation, const Device& device,
                                   const AttentionOperands& operands,
                                   const AttentionGradients& gradients, const PageTable& table);

std::string_view verb_of(AttentionPass pass);

}  // namespace maskforge
