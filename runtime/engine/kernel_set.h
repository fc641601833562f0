#pragma once

#include "runtime/device.h"

namespace maskforge {

struct LoadedProgram {
  LoadedProgram(const Plan& whole, std::shared_ptr<Executable> loaded)
      : plan{.config = whole.config,
             .workspace_bytes = whole.workspace_bytes,
             .requirements = whole.requirements,
             .growing_workspace = whole.growing_workspace},
        executable(std::move(loaded)) {}

  Plan plan;  // without its tables and launches
  std::shared_ptr<Executable> executable;
};

struct Kernel {
  KernelInfo info;
  std::shared_ptr<const LoadedProgram> main;
  std::shared_ptr<const LoadedProgram> fallback;

  Layout layout() const { return main->plan.config.layout; }

  i64 workspace_bytes(const Call& call = {}) const {
    return std::max(main->plan.workspace_for(call),
                    fallback ? fallback->plan.workspace_for(call) : 0);
  }

  void launch(const Call& call, Stream stream) const {
    (main->plan.accepts(call) ? main : fallback)->executable->launch(call, stream);
  }
};

// One kernel for each bucket, ascending.
using KernelSet = std::vector<Kernel>;

// The next bucket up, else the largest.
inline const Kernel& kernel_for(const KernelSet& kernels, i64 batch) {
  for (const Kernel& kernel : kernels) {
    if (batch <= kernel.info.batch) return kernel;
  }
  return kernels.back();
}

}  // namespace maskforge
