// What the next layer's norm needs of Y, behind a product that does not leave it itself.
#pragma once

#include "templates/linear/linear.cuh"

namespace kernels {

// A thread takes a run of one token.
template <LinearConfig C>
INLINE void next_norm(const LinearOperands& operands) {
  const NextNormOperands& next = operands.next_norm;
  const i64 token = token_tile();
  const u32 first = (blockIdx.x * blockDim.x + threadIdx.x) * kRun;
  let_next_kernel_start();
  const auto weights = next.load_weights<C.element, false>(first);
  wait_for_previous_kernel();
  if (token >= operands.batch) return;
  const auto y = Run<C.element>::load(operands.y, token * operands.y_stride + first,
                                      static_cast<int>(next.length - first));
  next.leave<C.next_norm>(token, first, y, weights, first < next.length);
}

}  // namespace kernels
