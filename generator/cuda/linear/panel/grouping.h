// Which tile rows share a CTA. A panel of X is loaded once for a group, so rows that touch the same
// panels belong together, and groups should cost about the same.
#pragma once

#include "generator/cuda/linear/panel/rows.h"

namespace maskforge {

struct RowGroup {
  std::vector<i64> rows;        // that have tiles; at most PanelConfig::group
  std::vector<i64> empty_rows;  // any number: they hold no accumulators
  double cost = 0;
};

// What a CTA spends, in clocks, on one panel, one tile and one row's output.
struct PanelCosts {
  double panel = 0;
  double tile = 0;
  double output = 0;
};

// Every row ends up in one of `count` groups, which must be enough to hold the rows with tiles.
// Under Sharing::x, `count` must be even, and groups 2i and 2i + 1 make a cluster.
std::vector<RowGroup> group_rows(const PanelRows& tiling, const kernels::PanelConfig& config,
                                 const PanelCosts& costs, i64 count, bool in_haste = false);

}  // namespace maskforge
