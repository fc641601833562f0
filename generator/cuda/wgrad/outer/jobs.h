// What the tiled families of the weight gradient share: the table `jobs`, and its cost.
#pragma once

#include "generator/cuda/wgrad/gradient_family.h"
#include "generator/cuda/wgrad/outer/cover.h"

namespace maskforge {

// How a config runs on a device. The first two are an SM's clocks for one token, by which the cover
// weighs panels against pairs.
struct OuterCosts {
  double panel_clocks = 0;
  double pair_clocks = 0;
  int occupancy = 1;

  // Only for the estimate.
  double panel_share = 1;  // of those clocks, that the kernel takes
  double pair_share = 1;
  int pairs_at_once = 1;      // on different quarters of the SM
  double lone_slowdown = 1;   // of one consumer's products, against the whole SM's
  double step_clocks = 0;     // of a stage's barriers
  double latency_clocks = 0;  // of its loads
  double start_clocks = 0;    // the launch included
};

// All of the config that the knobs of both families decide.
kernels::OuterConfig outer_config(const GradientProblem& problem, const Config& config);

// Adds the config, unless a job could not fill it, or its splits would be too short to pay.
void offer_outer(const GradientProblem& problem, const Config& config,
                 const kernels::OuterConfig& c, const OuterCosts& costs, Candidates& found);

// Up to kernels::OuterTables. Returns the geometry but for the threads.
KernelBuilder::Geometry add_jobs(KernelBuilder& kernel, const GradientProblem& problem,
                                 const kernels::OuterConfig& c, const OuterCosts& costs);

}  // namespace maskforge
