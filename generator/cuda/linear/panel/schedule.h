// Deals jobs to persistent workers ahead of time, so that a launch needs no counter on the device.
#pragma once

#include "base/basics.h"

namespace maskforge {

struct Assignment {
  i64 token_tile = 0;
  i64 job = 0;
};

// Each worker's list ascends by token tile: the workers then read the same part of X at the same
// time, and a shorter batch stays about as balanced. `work` must ascend by token tile too.
std::vector<std::vector<Assignment>> schedule(std::vector<Assignment> work,
                                              std::span<const double> job_costs, i64 workers);

}  // namespace maskforge
