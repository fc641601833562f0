// Turns groups of rows into the steps that the panel kernel runs.
#pragma once

#include <algorithm>
#include <array>

#include "generator/cuda/linear/panel/grouping.h"

namespace maskforge {

// One step of a cluster, or of a CTA where there are no clusters.
struct PanelStep {
  std::array<u32, 2> starts{};  // in the table, for each CTA
  int bytes = 0;         // in the ring; the same in both CTAs, so that their rings stay alike
  int stored_bytes = 0;  // that leave for Y
};

// What they do for one tile of tokens.
struct PanelJob {
  std::vector<PanelStep> steps;
  double cost = 0;
};

struct PanelPrograms {
  std::vector<u32> words;  // the table `steps`, without its spare words
  std::vector<PanelJob> jobs;
};

// Whether rows without tiles come out as zeros.
inline bool writes_zeros(const kernels::PanelConfig& c) {
  return c.addends_pitch() == 0 && !c.epilogue.residual && !c.fp8_output && !c.rope.exists();
}

// A panel that has more tiles in one group is loaded again.
inline int max_tiles_per_load(const kernels::PanelConfig& c) {
  return std::min(kernels::kMaxStepList - 1,
                  (kernels::kMaxStepBytes - c.panel_bytes()) / c.tile_bytes());
}

// Appends the groups' jobs. A step takes up to `step_panels` panels. Zeros are written after
// `zeros_at` halves of the products.
void write_programs(const PanelRows& tiling, const kernels::PanelConfig& config,
                    std::span<const RowGroup> groups, int step_panels, int zeros_at,
                    PanelPrograms& programs);

}  // namespace maskforge
