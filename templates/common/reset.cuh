// How persistent CTAs share out jobs whose lengths no planner knows: by counters at the start of
// the workspace, which the kernel `reset` zeroes.
#pragma once

#include "templates/ptx/grid.cuh"

namespace kernels {

// A whole warp calls this. Each CTA's first job is the one with its own number.
INLINE u32 take_job(void* workspace, int counter) {
  u32* const taken = static_cast<u32*>(workspace) + counter;
  return gridDim.x + from_lane(lane_id() == 0 ? atomicAdd(taken, 1) : 0, 0);
}

struct ResetConfig {
  int counters;
};

struct ResetOperands {
  void* workspace;
};

template <ResetConfig C>
INLINE void reset(const ResetOperands& operands) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (threadIdx.x < C.counters) static_cast<u32*>(operands.workspace)[threadIdx.x] = 0;
}

}  // namespace kernels
