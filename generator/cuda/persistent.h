// What the families share whose persistent CTAs take their jobs from a counter.
#pragma once

#include "generator/cuda/kernel_builder.h"
#include "templates/common/config.cuh"

namespace maskforge {

// Adds the kernel that zeroes the counters. The next one may be chained to it.
inline Plan with_reset(Plan plan) {
  KernelBuilder kernel(std::move(plan), "reset", Binding::live);
  kernel.set_config("ResetConfig");
  kernel.field("counters", kernels::kWarpSize);
  kernel.workspace("workspace", kernels::kCounterBytes);
  return std::move(kernel).finish({.threads = kernels::kWarpSize});
}

}  // namespace maskforge
