// The elements of X and W where both have one type: the layer's own, or FP8 with its scales.
#pragma once

#include "templates/linear/linear.cuh"
#include "templates/ptx/fp8.cuh"

namespace kernels {

template <auto C, bool IsFp8 = C.format.kind == Quantization::fp8>
struct Factor : Number<C.element> {};

template <auto C>
struct Factor<C, true> {
  using Stored = u8;
  static INLINE float widen(u8 byte) { return widen_fp8(byte); }
};

INLINE const float* block_scales(const LinearOperands& operands) {
  return weights_at<float>(operands, operands.scales_offset);
}

// Token by token, for the group of that column.
INLINE const float* token_scales(const LinearOperands& operands, u32 col) {
  return static_cast<const float*>(operands.x_scales) + col / kFp8Group * operands.x_scales_stride;
}

}  // namespace kernels
