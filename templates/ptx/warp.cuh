// Exchanges among the lanes of a warp.
#pragma once

#include "templates/common/element.cuh"

namespace kernels {

// Of an 8x8 matrix of 16-bit elements, of which lane i has pair i % 4 of row i / 4.
INLINE u32 transpose_8x8(u32 pair) {
  u32 transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
  return transposed;
}

// Lane i of four neighbours gets word i of them all, which makes pairs into stores of 16 bytes.
INLINE uint4 transpose_in_quad(u32 (&words)[4]) {
  UNROLL
  for (int step = 0; step < 4; ++step) {
    const int bit = 1 + step / 2;
    u32& low = words[step % 2 * (3 - bit)];
    u32& high = words[step % 2 * (3 - bit) + bit];
    const bool upper = (lane_id() & bit) != 0;
    const u32 got = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
    low = upper ? got : low;
    high = upper ? high : got;
  }
  return {words[0], words[1], words[2], words[3]};
}

INLINE float sum_of_quad(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

INLINE float largest_of_quad(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// Over so many neighbouring threads, in a fixed order. More than a warp must be the whole CTA, and
// meet in `sums`.
template <int Threads, class Real>
INLINE Real team_sum(Real value, Real* sums = nullptr) {
  UNROLL
  for (int bit = 1; bit < const_min(Threads, kWarpSize); bit *= 2)
    value += __shfl_xor_sync(kAllLanes, value, bit);
  if constexpr (Threads > kWarpSize) {
    if (lane_id() == 0) sums[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = sums[0];
    UNROLL
    for (int warp = 1; warp < Threads / kWarpSize; ++warp) value += sums[warp];
  }
  return value;
}

INLINE float largest_of_warp(float value) {
  UNROLL
  for (int bit = 1; bit < kWarpSize; bit *= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

}  // namespace kernels
