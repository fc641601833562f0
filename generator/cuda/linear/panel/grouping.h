// Which tile rows share a CTA. A panel of X is loaded once for a group, so rows that touch the same
// panels belong together, and groups should cost about the same.
#pragma once

#include <algorithm>

#include "generator/cuda/tiling.h"
#include "templates/linear/panel_config.cuh"

namespace maskforge {

// The rows that are grouped. Each is a stack of tile rows that make one output.
class PanelRows {
 public:
  struct Tile : Tiling::Tile {
    int layer;  // of the stack
  };

  // `outputs` are those of a token.
  PanelRows(Tiling tiling, const kernels::PanelConfig& c, i64 outputs)
      : tiling_(std::move(tiling)),
        rows_(ceil_div(outputs, c.outputs())),
        stack_(c.stack()),
        gated_(c.epilogue.gated) {}

  i64 rows() const { return rows_; }

  i64 length(i64 row) const {
    i64 count = 0;
    for_each_layer(row, [&](int /*layer*/, i64 tile_row) { count += tiling_.length(tile_row); });
    return count;
  }

  std::vector<Tile> tiles(i64 row) const {
    std::vector<Tile> found;
    for_each_layer(row, [&](int layer, i64 tile_row) {
      for (const Tiling::Tile& tile : tiling_.tiles(tile_row)) found.push_back({tile, layer});
    });
    return found;
  }

  struct Summary {
    i64 tiles = 0;
    i64 used_rows = 0;
    i64 longest_row = 0;
  };
  Summary summary() const {
    Summary summary;
    for (i64 row = 0; row < rows(); ++row) {
      const i64 count = length(row);
      summary.tiles += count;
      summary.used_rows += count > 0 ? 1 : 0;
      summary.longest_row = std::max(summary.longest_row, count);
    }
    return summary;
  }

 private:
  template <class Visit>
  void for_each_layer(i64 row, Visit visit) const {
    for (int layer = 0; layer < stack_; ++layer) {
      const i64 tile_row = gated_ ? row + layer * tiling_.rows() / 2 : row * stack_ + layer;
      if (tile_row < tiling_.rows()) visit(layer, tile_row);
    }
  }

  Tiling tiling_;
  i64 rows_;
  int stack_;
  bool gated_;
};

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
