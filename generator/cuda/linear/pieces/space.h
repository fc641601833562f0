// What the families share whose CTAs each take one piece of a row: the knobs that cut the rows,
// the estimate of the time, and the tables.
#pragma once

#include "generator/cuda/linear/pieces/cutter.h"
#include "generator/linear_family.h"
#include "templates/linear/piece_config.cuh"

namespace maskforge {

// The fields with which these kernels' configs go on after the epilogue.
struct PieceShape {
  int tile_rows = 0;
  int tokens = 0;
  int x_vector = 1;
  int y_vector = 1;
  int most_abreast = 8;  // a power of two, from 2
};

// What one unit of work asks of an SM, and then what a whole CTA does.
struct PieceCosts {
  double l2_bytes = 0;
  double shared_bytes = 0;  // through shared memory or L1
  double arithmetic_clocks = 0;
  double issue_clocks = 0;  // of starting its copies
  double wait_clocks = 0;   // that only other CTAs can hide

  double start_clocks = 0;
  int slices = 1;
  int resident = 1;  // CTAs that fit an SM
};

// What the units are: each `units` of them share `words` words of the table.
struct PieceList {
  std::vector<u32> table;
  i64 units = 1;
  i64 words = 1;
  i64 head_words = kernels::kHeadWords;  // none, if the kernel reads no heads
};

// The tile rows of the mask. Units are its tiles, in the order of the BSR values. A gated layer's
// rows have the tiles of both sides.
Cutter cutter_of_tiles(const LinearProblem& problem, Shape tile);

// How many neighbouring CTAs take one piece, each for its own tile of tokens.
int abreast(const LinearProblem& problem, const Config& config, const PieceShape& shape);

// The values of the knob `cluster`.
std::vector<int> cluster_sizes(const LinearProblem& problem);

// Adds `config`, with each useful value of the knob `ctas_per_sm`.
void offer_pieces(const LinearProblem& problem, const Config& config, const PieceShape& shape,
                  const PieceCosts& costs, Cutter& cutter, std::vector<Candidate>& found);

// Starts the config.
KernelBuilder start_pieces(const LinearProblem& problem, const Config& config, Binding binding,
                           std::string type, const PieceShape& shape);

// Adds kernels::LinearOperands and kernels::PieceTables. Returns the grid and the cluster.
KernelBuilder::Geometry add_pieces(KernelBuilder& kernel, const LinearProblem& problem,
                                   const Config& config, const PieceShape& shape,
                                   const Cutter& cutter, const PieceList& list);

// The same for the cutter and the list of tiles. Only this one takes gates, experts and slots, and
// adds the field `has_slots`.
KernelBuilder::Geometry add_tile_pieces(KernelBuilder& kernel, const LinearProblem& problem,
                                        const Config& config, const PieceShape& shape,
                                        i64 tile_cols, i64 head_words = kernels::kHeadWords);

}  // namespace maskforge
