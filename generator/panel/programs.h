// Turns groups of rows into the steps that the panel kernel runs.
#pragma once

#include "generator/panel/grouping.h"

namespace maskforge {

// What one cluster, or one CTA where there are no clusters, does for a tile of tokens.
struct PanelJob {
  std::vector<u32> programs;  // where each CTA's steps start in the table
  double cost = 0;
};

struct PanelPrograms {
  std::vector<u32> words;  // in the format of templates/panel_config.cuh
  std::vector<PanelJob> jobs;
};

// A step takes up to `step_panels` panels.
PanelPrograms write_programs(const Tiling& tiling, const kernels::PanelConfig& config,
                             std::span<const RowGroup> groups, int step_panels);

}  // namespace maskforge
