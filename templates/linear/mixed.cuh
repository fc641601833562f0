// Hopper's mixed-input kernel: INT4 or INT8 weights, and X in f16 or bf16.
//
// It computes Y transposed. Each consumer warpgroup has a slab of 64 rows of W as wgmma's A
// operand, in registers, and the tokens are the instruction's width. The CTA walks the columns that
// any of its slabs has, so one load of X serves them all. CTAs are persistent, unless a cluster
// splits K.
//
// FP8 experts share all of this but the products, which read W from shared memory, and are scaled
// step by step.
#pragma once

#include "templates/linear/mixed/consumer.cuh"
#include "templates/linear/mixed/producer.cuh"

namespace kernels {

template <MixedConfig C>
INLINE void mixed(const LinearOperands& operands, const TokenMaps& maps,
                  const MixedTables& tables) {
  constexpr int kConsumers = 4 * C.warpgroups;
  const int warp = from_lane(threadIdx.x / kWarpSize, 0);
  let_next_kernel_start();
  if (lane_id() == 0) {
    if (warp == kConsumers) prefetch_map(maps.x_boxes);
    for (int stage = warp; stage < C.stages; stage += kConsumers + kMixedProducers) {
      const MixedRing<C> ring(stage);
      ring.full_barrier().init(C.is_fp8() ? 2 : 1);
      ring.empty_barrier(ring.stage()).init(kConsumers);
    }
    if (C.split > 1 && warp < C.warpgroups) MixedOutput<C>::open_inbox(warp);
    fence_barrier_init();
  }
  __syncthreads();
  if constexpr (C.split > 1) arrive_at_cluster();
  if constexpr (C.experts > 0) wait_for_previous_kernel();
  if (warp >= kConsumers) {
    if constexpr (C.moves_registers()) give_up_registers<C.producer_registers()>();
    MixedProducer<C>(operands, maps, tables, warp - kConsumers).run();
  } else {
    if constexpr (C.moves_registers()) take_registers<C.registers()>();
    if constexpr (C.experts > 0) {
      fill_last_rows<C.element, 8>(operands, ExpertRuns<C.experts>(operands.ends, operands.batch),
                                   threadIdx.x, kConsumers * kWarpSize);
    }
    MixedConsumer<C>(operands, tables, warp).run();
  }
}

}  // namespace kernels
