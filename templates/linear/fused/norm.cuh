// The norm of X ahead of a product that does not take it itself, or of Y in place behind one.
#pragma once

#include "templates/linear/fused/token_norm.cuh"

namespace kernels {

template <NormConfig C>
INLINE void norm(const LinearOperands& operands, const NormOperands& norm_operands) {
  let_next_kernel_start();
  const TokenNorm<C> own(norm_operands);
  const i64 token = token_tile() * C.tokens() + threadIdx.x / C.team;
  wait_for_previous_kernel();
  if (token >= operands.batch) return;
  own.apply(own.load(token), shared_memory, [&](int first, const auto& values, int count) {
    own.store(token, first, values, count);
  });
}

}  // namespace kernels
