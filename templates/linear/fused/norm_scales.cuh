// Sums up the statistics of X, ahead of a product whose CTAs have too many tokens to do it.
#pragma once

#include "templates/linear/linear.cuh"

namespace kernels {

// A warp takes a token.
template <LinearConfig C>
INLINE void norm_scales(const LinearOperands& operands) {
  const DeferredOperands& deferred = operands.deferred;
  const i64 token = (token_tile() * blockDim.x + threadIdx.x) / kWarpSize;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= operands.batch) return;
  const TokenScale scale = deferred.sum_up<C.epilogue.norm, kWarpSize, 1>(token, true);
  if (lane_id() != 0) return;
  float* const own = static_cast<float*>(deferred.scales) + token;
  own[0] = scale.factor;
  own[DeferredOperands::shifts_offset(operands.batch)] = scale.shift;
}

}  // namespace kernels
