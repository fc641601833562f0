#pragma once

#include "runtime/cuda/cublas.h"
#include "runtime/device.h"

namespace maskforge::cuda {

using Module = std::shared_ptr<CUmod_st>;

// What a plan's launches refer to.
struct Resources {
  std::shared_ptr<const Context> context;
  bool can_chain = false;
  std::vector<Module> modules;  // one for each kernel
  Memory tables;
  std::vector<const void*> table_starts;
  const Cublas* cublas = nullptr;
  OwnedStream transfers;
};

// The context must be current. A graph that captures a launch keeps the executable alive, and
// whatever memory of a Device's the call points into.
std::shared_ptr<Executable> make_executable(const Plan& plan, Resources resources);

// For a graph that its executable and its memory outlive. The context must be current.
void launch_unretained(const Executable& executable, const Call& call, CUstream stream);

}  // namespace maskforge::cuda
