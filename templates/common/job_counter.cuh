// How persistent CTAs share out jobs whose lengths no planner knows. The counters are at the start
// of the workspace, and the kernel `reset` zeroes them.
#pragma once

#include "templates/common/element.cuh"

namespace kernels {

// A whole warp calls this. Each CTA's first job is the one with its own number.
INLINE u32 take_job(void* workspace, int counter) {
  u32* const taken = static_cast<u32*>(workspace) + counter;
  return gridDim.x + from_lane(lane_id() == 0 ? atomicAdd(taken, 1) : 0, 0);
}

}  // namespace kernels
