// Quantizes the outputs that the kernel before has left in the workspace.
#pragma once

#include "templates/linear/linear.cuh"
#include "templates/ptx/fp8.cuh"

namespace kernels {

struct Fp8OutputOperands {
  const void* outputs;  // packed, in the layer's type
  void* y;
  i64 y_stride;
  void* y_scales;
  i64 y_scales_stride;
  i64 batch;
  i64 rows;
};

// A warp takes one group of one token.
template <LinearConfig C>
INLINE void fp8_output(const Fp8OutputOperands& operands) {
  constexpr int kPerLane = kFp8Group / kWarpSize;
  const i64 token = token_tile();
  const i64 group = (i64{blockIdx.x} * blockDim.x + threadIdx.x) / kWarpSize;
  const auto row_at = [&](int i) { return group * kFp8Group + i * kWarpSize + lane_id(); };
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= operands.batch || group * kFp8Group >= operands.rows) return;

  const Stored<C.element>* const from =
      static_cast<const Stored<C.element>*>(operands.outputs) + token * operands.rows;
  float values[kPerLane];
  float largest = 0;
  UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    values[i] = row_at(i) < operands.rows ? Number<C.element>::widen(from[row_at(i)]) : 0;
    largest = fmaxf(largest, fabsf(values[i]));
  }
  // The bits of floats without a sign are in the order of their values.
  largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
  const float scale = fp8_scale(largest);
  u8* const to = static_cast<u8*>(operands.y) + token * operands.y_stride;
  UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    if (row_at(i) < operands.rows)
      to[row_at(i)] = static_cast<u8>(narrow_to_fp8(values[i] / scale, 0));
  }
  if (lane_id() == 0)
    static_cast<float*>(operands.y_scales)[group * operands.y_scales_stride + token] = scale;
}

}  // namespace kernels
