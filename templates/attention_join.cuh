// Joins the splits of attention_decode, in a fixed order. A CTA takes one query of one head.
#pragma once

#include "templates/attention/partials.cuh"
#include "templates/attention/rows.cuh"
#include "templates/ptx/grid.cuh"
#include "templates/ptx/shared.cuh"

namespace kernels {

template <AttentionConfig C>
INLINE void attention_join(const AttentionOperands& operands) {
  constexpr int kWarps = C.join_warps();
  constexpr int kTurns = (C.splits + kWarps - 1) / kWarps;
  constexpr int kLaneTurns = (C.splits + kWarpSize - 1) / kWarpSize;
  constexpr int kSize = C.head_size / kWarpSize;
  using Part = Vector<float, kSize>;
  const int warp = threadIdx.x / kWarpSize;
  const i64 row = (i64{blockIdx.z} * C.heads + blockIdx.y) * operands.queries + blockIdx.x;
  const auto lse2_of = [&](int split) {
    return split < C.splits ? partial<C>(operands, row, split)[C.head_size] : -infinity();
  };
  let_next_kernel_start();
  wait_for_previous_kernel();

  // All loads come first. Each warp finds the total by itself.
  Part parts[kTurns];
  float own[kTurns];
  float all[kLaneTurns];
  UNROLL
  for (int i = 0; i < kTurns; ++i) {
    const int split = i * kWarps + warp;
    parts[i] = reinterpret_cast<const Part*>(
        partial<C>(operands, row, min(split, C.splits - 1)))[lane_id()];
    own[i] = lse2_of(split);
  }
  float top = -infinity();
  UNROLL
  for (int i = 0; i < kLaneTurns; ++i)
    top = fmaxf(top, all[i] = lse2_of(i * kWarpSize + lane_id()));
  UNROLL
  for (int bit = 1; bit < kWarpSize; bit *= 2)
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, bit));
  if (top == -infinity()) top = 0;
  float total = 0;
  UNROLL
  for (int i = 0; i < kLaneTurns; ++i) total += fast_exp2(all[i] - top);
  UNROLL
  for (int bit = 1; bit < kWarpSize; bit *= 2) total += __shfl_xor_sync(kAllLanes, total, bit);

  Part sum{};
  const auto add = [&](const Part& part, float weight) {
    UNROLL
    for (int j = 0; j < kSize; ++j) sum.at[j] += weight * part.at[j];
  };
  UNROLL
  for (int i = 0; i < kTurns; ++i) add(parts[i], fast_exp2(own[i] - top));
  Part* const sums = reinterpret_cast<Part*>(shared_memory);
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (warp > 0) return;
  UNROLL
  for (int other = 1; other < kWarps; ++other) add(sums[other * kWarpSize + lane_id()], 1);
  UNROLL
  for (int j = 0; j < kSize; ++j) sum.at[j] *= total == 0 ? 0 : fast_reciprocal(total);
  store_rounded<C.element, kSize>(
      operands.o.row(blockIdx.z, blockIdx.y, blockIdx.x) + lane_id() * kSize, sum.at);
  if (operands.lse != nullptr && lane_id() == 0)
    static_cast<float*>(operands.lse)[row] = (top + __log2f(total)) * kLogOf2;
}

}  // namespace kernels
