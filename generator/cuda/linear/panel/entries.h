// Makes a schedule entry of every step that a CTA runs: its offset in the ring, and its wait mask.
#pragma once

#include "generator/cuda/linear/panel/programs.h"
#include "generator/cuda/linear/panel/schedule.h"

namespace maskforge {

// The tables of templates/linear/panel_config.cuh.
struct ScheduleTables {
  std::vector<u32> entries;
  std::vector<u32> counts;  // one for each CTA
  i64 per_cta = 0;
};

// Each CTA's table has at least `capacity` entries.
ScheduleTables schedule_tables(std::span<const PanelJob> jobs,
                               std::span<const std::vector<Assignment>> lists, int cluster,
                               i64 capacity);

}  // namespace maskforge
