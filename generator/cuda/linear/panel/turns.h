// Gives every step that a CTA runs its place in the ring of shared memory.
#pragma once

#include "generator/cuda/linear/panel/programs.h"
#include "generator/cuda/linear/panel/schedule.h"

namespace maskforge {

// The tables of templates/linear/panel_config.cuh.
struct PanelTurns {
  std::vector<u32> turns;
  std::vector<u32> counts;  // one for each CTA
  i64 per_cta = 0;
};

// Each CTA gets room for at least `room` turns.
PanelTurns place_turns(std::span<const PanelJob> jobs,
                       std::span<const std::vector<Assignment>> lists, int cluster, i64 room);

}  // namespace maskforge
