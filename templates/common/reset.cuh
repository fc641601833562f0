// Zeroes the counters of job_counter.cuh.
#pragma once

#include "templates/ptx/grid.cuh"

namespace kernels {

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
