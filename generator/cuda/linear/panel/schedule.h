// Deals jobs to persistent workers ahead of time, so that a launch needs no counter on the device.
#pragma once

#include "generator/cuda/linear/panel/programs.h"

namespace maskforge {

struct Assignment {
  i64 token_tile = 0;
  i64 job = 0;
};

// Each worker's list ascends by token tile: the workers then read the same part of X at the same
// time, and a shorter batch stays about as balanced. `work` must ascend by token tile too.
std::vector<std::vector<Assignment>> schedule(std::vector<Assignment> work,
                                              std::span<const double> job_costs, i64 workers);

// The tables of templates/linear/panel_config.cuh.
struct ScheduleTables {
  std::vector<u32> entries;
  std::vector<u32> counts;  // one for each CTA
  i64 per_cta = 0;
};

// Makes a schedule entry of every step that a CTA runs: its offset in the ring, and its wait mask.
// Each CTA's table has at least `capacity` entries.
ScheduleTables schedule_tables(std::span<const PanelJob> jobs,
                               std::span<const std::vector<Assignment>> lists, int cluster,
                               i64 capacity);

}  // namespace maskforge
