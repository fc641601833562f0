#pragma once

#include "runtime/engine/engine.h"

namespace maskforge {

// The kernels of one live operation. They have tables of their own, which another mask's can
// replace.
class LiveKernels {
 public:
  // The choices were made for `typical`, which is the same operation on another mask.
  LiveKernels(const Loader& loader, std::span<const Choice> choices,
              const std::shared_ptr<const Operation>& typical,
              const std::shared_ptr<const Operation>& operation);

  const KernelSet& kernels() const { return kernels_; }

  // Gives the kernels of a layer the tables of other operations. All plans are made first, so a
  // change that fails leaves the layer as it was.
  struct Change {
    LiveKernels& kernels;
    std::shared_ptr<const Operation> operation;
  };
  static void change(const Device& device, std::span<const Change> changes);

 private:
  struct Part {
    i64 batch;
    Target target;
    Plan plan;  // the first one, with empty tables
    std::shared_ptr<Executable> executable;
  };

  KernelSet kernels_;
  std::vector<Part> parts_;
};

}  // namespace maskforge
