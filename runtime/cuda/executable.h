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
  std::shared_ptr<const Cublas> cublas;
};

// The context must be current.
std::shared_ptr<Executable> make_executable(const Plan& plan, Resources resources);

}  // namespace maskforge::cuda
