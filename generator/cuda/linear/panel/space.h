// The panel family's search space: which configs exist, what they mean, and what they should cost.
#pragma once

#include "generator/cuda/linear/panel/grouping.h"
#include "generator/linear_family.h"

namespace maskforge {

struct PanelChoice {
  kernels::PanelConfig kernel;
  int step_panels = 1;
  int zeros_at = 0;
  bool spread = false;  // use more groups than needed, if that fills the last wave of SMs

  PanelChoice(const LinearProblem& problem, const Config& config);

  PanelRows tiling(const LinearProblem& problem) const;
  PanelCosts costs() const;

  // A worker is a cluster, or a CTA where there are none.
  i64 workers(const LinearProblem& problem) const;
  i64 groups(const LinearProblem& problem, i64 used_rows) const;
};

void offer_panels(const LinearProblem& problem, SearchSpace space, Candidates& found);

}  // namespace maskforge
