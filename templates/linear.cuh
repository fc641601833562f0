// The linear operation's operands, for kernels that address global memory themselves.
#pragma once

#include "templates/epilogue.cuh"

namespace kernels {

// Strides count elements. The residual may be y itself.
struct LinearOperands {
  const void* x;
  i64 x_stride;
  const void* w;
  const void* bias;
  const void* residual;
  i64 residual_stride;
  void* y;
  i64 y_stride;
  i64 batch;
  i64 rows;  // of W: the outputs of one token
  i64 cols;  // of W: the inputs of one token
};

// Tiles of tokens run along the grid's y, and go on along z where y would pass its limit.
INLINE i64 token_tile() { return i64{blockIdx.z} * gridDim.y + blockIdx.y; }

// Finishes and stores `Size` neighbouring outputs of one token, unless they lie outside Y.
template <Element E, Epilogue Parts, int Size>
INLINE void store_outputs(const LinearOperands& operands, i64 token, i64 row, const Sum<E>* sums) {
  if (token >= operands.batch || row >= operands.rows) return;
  using Values = Vector<Stored<E>, Size>;
  Values bias{};
  Values residual{};
  if constexpr (Parts.bias) bias = load_vector<E, Size>(operands.bias, row);
  if constexpr (Parts.residual) {
    residual = load_vector<E, Size>(operands.residual, token * operands.residual_stride + row);
  }
  Values y;
  UNROLL
  for (int i = 0; i < Size; ++i) {
    y.at[i] = Number<E>::narrow(finish<E, Parts>(sums[i], bias.at[i], residual.at[i]));
  }
  Stored<E>* const to = static_cast<Stored<E>*>(operands.y) + token * operands.y_stride + row;
  *reinterpret_cast<Values*>(to) = y;
}

}  // namespace kernels
