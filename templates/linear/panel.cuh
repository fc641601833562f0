// The large-batch kernel for Hopper.
//
// A persistent CTA takes a tile of tokens and a group of tile rows of W, and walks only the column
// panels of X that the group touches, so one load of X serves every stored block in that panel.
// Producer warps load by TMA into a ring, consumer warpgroups multiply, and a storer writes Y.
#pragma once

#include "templates/linear/panel/consumer.cuh"
#include "templates/linear/panel/producer.cuh"
#include "templates/linear/panel/storer.cuh"
#include "templates/ptx/grid.cuh"

namespace kernels {

template <PanelConfig C>
INLINE void panel(const TokenMaps& x, const PanelOperands& operands) {
  const int warp = from_lane(threadIdx.x / kWarpSize, 0);
  const int helper = warp - kConsumerWarps<C>;
  PanelProducer<C> producer(x, operands, helper);
  if (helper >= 0 && helper < kProducerWarps) producer.load_entries(true);
  if (helper == kProducerWarps && lane_id() == 0) {
    if (operands.batch >= C.tokens) prefetch_map(x.x_boxes);
    if (operands.batch % C.tokens != 0) prefetch_map(x.x_tail);
    prefetch_map(operands.w);
    prefetch_map(operands.y);
  }
  let_next_kernel_start();
  init_ring<C>(warp);

  if (helper >= 0) {
    if constexpr (C.warpgroups > 1) give_up_registers<kHelperRegisters>();
    if (helper < kProducerWarps) {
      wait_for_previous_kernel();  // the other roles act only on the producers' word
      producer.run();
    } else {
      PanelStorer<C>().run(operands.y);
    }
  } else {
    if constexpr (C.warpgroups > 1) take_registers<consumer_registers(C.warpgroups)>();
    PanelConsumer<C>(operands, warp / 4).run();
  }
  // A CTA must outlive its partner's arrivals on its barriers.
  if constexpr (C.cluster() > 1) {
    __syncwarp();
    sync_cluster();
  }
}

}  // namespace kernels
