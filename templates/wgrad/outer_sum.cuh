// Adds up the splits' shares of the weight gradient, in a fixed order.
#pragma once

#include "templates/wgrad/gradient.cuh"

namespace kernels {

template <OuterSumConfig C>
INLINE void outer_sum(const GradientOperands& operands) {
  constexpr GradientShape kG = C.gradient;
  using Accumulators = Vector<Accumulator<C.element>, C.vector>;
  const i64 own = (i64{blockIdx.x} * C.kThreads + threadIdx.x) * C.vector;
  const i64 first = own < operands.values ? in_slot<kG>(operands, own) : 0;
  clear_spare_slots<kG>(operands, C.kThreads);
  if (own >= __ldg(operands.counts + kStoredBlocks) * kG.block_values()) return;
  Accumulator<C.element> total[1][C.vector] = {};
#pragma unroll 8
  for (int split = 0; split < kG.splits; ++split) {
    const Accumulators share = *reinterpret_cast<const Accumulators*>(
        static_cast<const Accumulator<C.element>*>(operands.shares) + split * operands.values +
        first);
    UNROLL
    for (int i = 0; i < C.vector; ++i) total[0][i] += share.at[i];
  }
  write_gradient<kG.result>(operands, total, [&](int /*run*/) { return first; });
}

}  // namespace kernels
