// Programmatic dependent launch (sm_90). In a launch that is not chained, and on older devices,
// these do nothing.
#pragma once

#include "templates/common/element.cuh"

namespace kernels {

// Once all CTAs have said so, a chained kernel behind this one may begin.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns, a kernel may read only its tables and the weights, and may write nothing.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace kernels
