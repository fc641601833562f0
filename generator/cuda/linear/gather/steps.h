// Cuts the stored blocks of a CTA's rows into the steps of the gather kernel.
#pragma once

#include "generator/cuda/linear/split_k/splitter.h"
#include "maskforge/mask.h"
#include "templates/linear/gather_config.cuh"

namespace maskforge {

// Neighbouring block rows, as near to equal in number as can be.
struct RowGroups {
  const Mask& mask;
  i64 count;

  Range rows(i64 group) const {
    return {mask.grid().rows * group / count, mask.grid().rows * (group + 1) / count};
  }
  // Without its work.
  WorkRow outputs(i64 group) const;
};

struct GatherSteps {
  std::vector<WorkRow> rows;  // one for each group
  std::vector<u32> list;      // of kernels::GatherRun
};

// Each step takes as many columns as fit a stage, and leaves out the panels that no row touches.
GatherSteps write_steps(const RowGroups& groups, const kernels::GatherConfig& config);

}  // namespace maskforge
