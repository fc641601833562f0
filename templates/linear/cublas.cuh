// The part of an epilogue that cuBLASLt lacks, applied to Y in place.
#pragma once

#include "templates/linear/linear.cuh"

namespace kernels {

// A thread takes one output of one token. The epilogue has no residual.
template <LinearConfig C>
INLINE void cublas(const LinearOperands& operands) {
  const i64 token = token_tile();
  const i64 row = i64{blockIdx.x} * blockDim.x + threadIdx.x;
  if (token >= operands.batch || row >= operands.rows) return;
  const auto sum = load_vector<C.element, 1>(operands.y, token * operands.y_stride + row);
  store_outputs<C.element, C.epilogue, 1>(operands, token, row,
                                          [&](int, int) { return sum.at[0]; });
}

}  // namespace kernels
