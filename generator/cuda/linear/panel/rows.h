// The rows that the panel kernel groups. Each is a stack of tile rows that make one output.
#pragma once

#include "generator/cuda/tiling.h"
#include "templates/linear/panel_config.cuh"

namespace maskforge {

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

  Tiling::Summary summary() const { return Tiling::summary_of(*this); }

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

}  // namespace maskforge
