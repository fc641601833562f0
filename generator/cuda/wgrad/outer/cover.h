// Deals the tiles of dW to jobs. Tiles are the edges of a graph whose nodes are the panels of dY
// and of X, so a job that loads few panels for many tiles is a dense subgraph.
#pragma once

#include "base/basics.h"
#include "maskforge/mask.h"

namespace maskforge {

// The panels of dY are the first nodes.
struct TileGraph {
  struct Edge {
    i32 row;  // both are nodes
    i32 col;
    u32 offset;  // as in kernels::TilePair
  };

  // `slots` has an entry for each of the mask's blocks.
  TileGraph(const Mask& mask, int side, std::span<const i32> slots);

  i32 rows = 0;
  i32 nodes = 0;
  bool has_halves = false;  // nodes 2i and 2i + 1 always meet the same blocks
  std::vector<Edge> edges;
};

// What a job may have, and what one of each costs it.
struct JobLimits {
  int panels = 0;
  int pairs = 0;
  double panel_clocks = 0;
  double pair_clocks = 0;
};

using TileJob = std::vector<i32>;  // edges; each connected part of them takes whole pairs

// The jobs run `at_once` at a time. They take as few waves as can be, and are then made as cheap
// as still fits those.
std::vector<TileJob> cover_tiles(const TileGraph& graph, const JobLimits& limits, i64 at_once);

// No mask of so many tiles needs more jobs.
i64 max_jobs(i64 tiles, const JobLimits& limits, i64 at_once);

}  // namespace maskforge
