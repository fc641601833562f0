// Hopper's kernel for mid-size batches, which both shares X among many rows and splits K.
//
// A CTA takes a tile of tokens, a band of tile rows of W, and a slice of the panels of X that the
// band touches. The CTAs of a cluster take the other slices, and may also multicast X or W.
#pragma once

#include "templates/linear/band/output.cuh"
#include "templates/linear/band/producer.cuh"

namespace kernels {

struct BandMaps {
  const TensorMap* w_boxes;
};

// The whole table comes in one read from a known address, while the barriers are made.
template <BandConfig C>
INLINE void start_band(const BandTables& tables, int warp) {
  constexpr int kConsumers = 4 * C.warpgroups();
  static_assert(C.warpgroups() <= 2 && C.step_panels <= 2);
  static_assert((sizeof(BandHead) + sizeof(BandControl::steps)) / 16 <= C.threads());
  BandControl& control = band_control();
  const u32 vectors = sizeof(BandHead) / 16 + static_cast<u32>(tables.steps_per_cta);
  uint4 words{};
  if (threadIdx.x < vectors)
    words = __ldg(reinterpret_cast<const uint4*>(tables.bands) + BandCta<C>::band() * vectors +
                  threadIdx.x);
  let_next_kernel_start();
  if (warp < kConsumers && elect_one()) {
    UNROLL
    for (int first = 0; first < kBandSlots; first += kConsumers) {
      if (first + warp >= kBandSlots) break;
      control.full[first + warp].init(2);
      control.empty[first + warp].init(kConsumers * C.sharers);
    }
    if constexpr (C.splits > 1) control.inbox[warp].init(1);
    fence_barrier_init();
  }
  __syncwarp();
  if constexpr (C.sharers > 1) arrive_at_cluster();
  if (threadIdx.x < vectors) reinterpret_cast<uint4*>(&control)[threadIdx.x] = words;
  __syncthreads();
  if constexpr (C.sharers > 1) wait_for_cluster();
}

template <BandConfig C>
INLINE void band(const LinearOperands& operands, const BandTables& tables, const TokenMaps& x_maps,
                 const BandMaps& maps) {
  const int warp = from_lane(threadIdx.x / kWarpSize, 0);
  const int helper = warp - 4 * C.warpgroups();
  if (token_tile() * C.cluster_tokens() >= operands.batch) return;
  const int tokens = BandCta<C>::tokens(operands);
  const TensorMap* const x = x_maps.for_rows<C.tokens>(tokens);
  if (helper == 0) prefetch_map(maps.w_boxes);
  if (helper == kBandWeightWarps && tokens > 0) prefetch_map(x);
  start_band<C>(tables, warp);

  if (helper >= 0) {
    if constexpr (C.warpgroups() > 1) give_up_registers<kHelperRegisters>();
    if (helper < kBandWeightWarps) {
      BandProducer<C>::load_w(maps.w_boxes, helper);
    } else {
      BandProducer<C>::load_x(x, tokens);
    }
  } else {
    if constexpr (C.warpgroups() > 1) take_registers<consumer_registers(C.warpgroups())>();
    BandAccumulators<C> acc = {};
    BandConsumer<C>(warp).run(acc);
    wait_for_previous_kernel();
    BandOutput<C>(operands, warp).run(acc);
  }
}

}  // namespace kernels
