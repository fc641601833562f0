// What the split-K families share, whose CTAs each take one work item: the knobs that split the
// rows, the estimate of the time, and the tables.
#pragma once

#include "generator/cuda/linear/split_k/splitter.h"
#include "generator/linear_family.h"
#include "templates/linear/split_k_config.cuh"

namespace maskforge {

using kernels::SplitKConfig;

// From the knobs `tokens` and `cluster`, with aligned operands.
SplitKConfig split_k_config(const LinearProblem& problem, const Config& config, int tile_rows);

// What one unit of work asks of an SM, and then what a whole CTA does.
struct SplitKCosts {
  double x_bytes = 0;  // from L2
  double w_bytes = 0;
  double shared_bytes = 0;  // through shared memory or L1
  double arithmetic_clocks = 0;
  double busy_clocks = 0;          // for which all of that takes the SM
  double wait_clocks = 0;          // that only other CTAs can hide
  double longest_wait_clocks = 0;  // in the longest work item, if they are more there
  double per_iteration = 1;        // units that a CTA takes at once

  double start_clocks = 0;   // the launch included
  double overlap = 2;        // of work and waiting, as the power of rates::overlapped_at()
  double late_share = 0.23;  // of the longest work item's excess, which a last wave waits for
  int slices = 1;
  int occupancy = 1;  // CTAs that are sure to fit an SM
  int likely_occupancy = occupancy;
};

// What the units are: each `units` of them share `words` words of the table.
struct UnitList {
  std::vector<u32> table;
  i64 units = 1;
  i64 words = 1;
  i64 head_words = kernels::kHeadWords;  // none, if the kernel reads no heads
};

// The tile rows of the mask. Units are its tiles, in the order of the BSR values. A gated layer's
// rows have the tiles of both sides.
Splitter splitter_of_tiles(const LinearProblem& problem, Shape tile);

// The values of the knob `cluster`.
std::vector<int> cluster_sizes(const LinearProblem& problem);

// Adds `config`, with each useful value of the knob `ctas_per_sm`.
void offer_split_k(const LinearProblem& problem, const Config& config, const SplitKConfig& c,
                   const SplitKCosts& costs, Splitter& splitter, Candidates& found);

// Names the config's type, and sets the fields of its base.
KernelBuilder start_split_k(const Config& config, Binding binding, std::string type,
                            const SplitKConfig& c);

// Adds kernels::LinearOperands and kernels::SplitKTables. Returns the grid and the cluster.
KernelBuilder::Geometry add_items(KernelBuilder& kernel, const LinearProblem& problem,
                                  const Config& config, const SplitKConfig& c,
                                  const Splitter& splitter, const UnitList& list);

// The same for the splitter and the list of tiles. Only this one takes gates, experts, slots and
// RoPE.
KernelBuilder::Geometry add_tile_items(KernelBuilder& kernel, const LinearProblem& problem,
                                       const Config& config, const SplitKConfig& c, i64 tile_cols,
                                       i64 head_words = kernels::kHeadWords);

}  // namespace maskforge
