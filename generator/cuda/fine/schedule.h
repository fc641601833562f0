// What the families for 2:4 and for bitmaps share: their steps, their work items and the estimate
// of their time. See templates/fine/fine_config.cuh.
#pragma once

#include "generator/cuda/linear/split_k/space.h"
#include "templates/fine/fine_config.cuh"

namespace maskforge {

using kernels::FineConfig;

// What a family's kernel asks of an SM for one tile, beside the loads.
struct FineCosts {
  double shared_bytes = 0;  // of X, that the tensor cores read
  double arithmetic_clocks = 0;
  double step_clocks = 0;   // that a slice takes for a step, however idle the SM is
  double start_clocks = 0;  // the launch included
  double x_weight = 1;      // of a byte of X from L2, against other families'
  int occupancy = 1;
  int w_sharers = 1;
  bool persistent = false;
};

class FineSchedule {
 public:
  // For CTAs that take so many slabs of each side.
  FineSchedule(const LinearProblem& problem, int side_slabs);

  // From the knobs `tokens`, `slices`, `stages` and `cluster`, with aligned operands.
  FineConfig kernel_config(const Config& config) const;
  // Adds the config, unless a smaller cluster or ring would do the same.
  void offer(const Config& config, const FineConfig& c, const FineCosts& costs, Candidates& found);

  // A launch with a CTA for each work item and tile of tokens. It has the fields of the config's
  // base, kernels::LinearOperands and kernels::SplitKTables.
  struct Launch {
    KernelBuilder kernel;
    KernelBuilder::Geometry geometry;
    i64 items = 0;
  };
  template <class Kernel>
  Launch start(const Config& config, Binding binding, std::string type, const Kernel& c,
               int occupancy) const {
    Launch launch = start_base(config, binding, std::move(type), c, occupancy);
    launch.geometry.threads = c.threads();
    launch.geometry.shared_bytes = c.shared_bytes();
    return launch;
  }

 private:
  Launch start_base(const Config& config, Binding binding, std::string type, const FineConfig& c,
                    int occupancy) const;
  std::vector<WorkRow> list_steps();
  Splitter::Rule rule_of(const FineConfig& c, int occupancy) const;

  const LinearProblem& problem_;
  int side_slabs_;
  double tile_bytes_;  // in the mean
  std::vector<u32> steps_;
  Splitter splitter_;
};

}  // namespace maskforge
