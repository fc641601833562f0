// What the splits of a decoding step leave in the workspace.
#pragma once

#include "templates/attention/operands.cuh"

namespace kernels {

// One split's output for a query, and behind it its log-sum-exp to the base 2. Rows are numbered as
// in the operands' lse.
template <AttentionConfig C>
INLINE float* partial(const AttentionOperands& operands, i64 row, int split) {
  return static_cast<float*>(operands.workspace) + (row * C.splits + split) * C.partial_floats();
}

}  // namespace kernels
