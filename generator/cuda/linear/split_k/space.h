// What the split-K families share, whose CTAs each take one work item: the knobs that split the
// rows, the estimate of the time, and the tables.
#pragma once

#include "generator/cuda/linear/split_k/splitter.h"
#include "generator/linear_family.h"
#include "templates/linear/split_k_config.cuh"

namespace maskforge {

// The fields with which these kernels' configs go on after the epilogue.
struct SplitKShape {
  int tile_rows = 0;
  int tokens = 0;
  int x_vector = 1;
  int y_vector = 1;
  int max_group_m = 8;  // a power of two, from 2
};

// What one unit of work asks of an SM, and then what a whole CTA does.
struct SplitKCosts {
  double l2_bytes = 0;
  double shared_bytes = 0;  // through shared memory or L1
  double arithmetic_clocks = 0;
  double issue_clocks = 0;  // of starting its copies
  double wait_clocks = 0;   // that only other CTAs can hide

  double start_clocks = 0;
  int slices = 1;
  int occupancy = 1;  // CTAs that fit an SM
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

// Rasterisation: how many neighbouring CTAs take one work item, each for its own tile of tokens.
int group_m(const LinearProblem& problem, const Config& config, const SplitKShape& shape);

// The values of the knob `cluster`.
std::vector<int> cluster_sizes(const LinearProblem& problem);

// Adds `config`, with each useful value of the knob `ctas_per_sm`.
void offer_split_k(const LinearProblem& problem, const Config& config, const SplitKShape& shape,
                   const SplitKCosts& costs, Splitter& splitter, std::vector<Candidate>& found);

// Starts the config.
KernelBuilder start_split_k(const LinearProblem& problem, const Config& config, Binding binding,
                            std::string type, const SplitKShape& shape);

// Adds kernels::LinearOperands and kernels::SplitKTables. Returns the grid and the cluster.
KernelBuilder::Geometry add_items(KernelBuilder& kernel, const LinearProblem& problem,
                                  const Config& config, const SplitKShape& shape,
                                  const Splitter& splitter, const UnitList& list);

// The same for the splitter and the list of tiles. Only this one takes gates, experts and slots,
// and adds the field `has_slots`.
KernelBuilder::Geometry add_tile_items(KernelBuilder& kernel, const LinearProblem& problem,
                                       const Config& config, const SplitKShape& shape,
                                       i64 tile_cols, i64 head_words = kernels::kHeadWords);

}  // namespace maskforge
