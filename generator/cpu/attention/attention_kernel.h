// The kernel of the family `lanes`. A task owns a tile of rows, which it holds transposed, a row to
// a lane. The rows that they meet come in runs, and their elements are broadcast. So the softmax
// needs no sum across lanes, and all products are one loop over a tile of registers.
#pragma once

#include "generator/family.h"
#include "problem/ops/attention.h"

namespace maskforge::cpu {

// The heads whose queries share a tile. They have one key head and one mask.
i64 heads_in_tile(const Attention& operation);

Plan attention_plan(const Attention& operation, const Target& target, const Config& config,
                    Binding binding);

// The same for one pass. The forward kernel also decodes.
Plan attention_forward_plan(const Attention& operation, const Target& target, const Config& config,
                            Binding binding);
Plan attention_backward_plan(const Attention& operation, const Target& target, const Config& config,
                             Binding binding);

}  // namespace maskforge::cpu
