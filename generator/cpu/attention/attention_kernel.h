// The kernel of the family `lanes`. A task owns a tile of rows, which it holds transposed, a row to
// a lane. The rows that they meet come in runs, and their elements are broadcast. So the softmax
// needs no sum across lanes, and all products are one loop over a tile of registers.
//
// In the forward pass and in decoding, tiles are of queries. The backward pass has tiles of queries
// for dQ and tiles of keys for dK and dV. It computes the scores twice, and so no task waits for
// another or adds to its output.
#pragma once

#include "generator/family.h"
#include "problem/ops/attention.h"

namespace maskforge::cpu {

// The heads whose queries share a tile. They have one key head and one mask.
i64 heads_in_tile(const Attention& operation);

Plan attention_plan(const Attention& operation, const Target& target, const Config& config,
                    Binding binding);

}  // namespace maskforge::cpu
