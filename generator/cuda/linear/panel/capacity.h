// Bounds on the panel kernel's tables that hold for every mask within a live layer's capacity.
#pragma once

#include "generator/cuda/linear/panel/space.h"

namespace maskforge {

// All are for one tile of tokens.
struct PanelCapacity {
  PanelCapacity(const LinearProblem& problem, const PanelChoice& choice);

  i64 jobs;         // of the coarser grouping
  i64 longest_job;  // in steps
  i64 steps;        // of either grouping
  i64 words;        // of the table `steps`, with both
};

}  // namespace maskforge
