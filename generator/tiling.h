#pragma once

#include <set>

#include "maskforge/mask.h"
#include "problem/basics.h"

namespace maskforge {

// A mask's stored blocks, cut into the tiles that a kernel works on. Tiles that lie wholly past a
// ragged edge are left out.
class Tiling {
 public:
  struct Tile {
    i64 col;     // in tiles
    i64 offset;  // of its first element in the BSR values
  };

  // The tile's sides must divide the block's. With a `block_index`, the values hold the transpose.
  Tiling(Mask mask, Shape tile, std::span<const i32> block_index = {})
      : mask_(std::move(mask)), tile_(tile), block_index_(block_index) {}

  Shape tile() const { return tile_; }
  i64 rows() const { return ceil_div(mask_.shape().rows, tile_.rows); }
  i64 length(i64 row) const;
  std::vector<Tile> tiles(i64 row) const;

  struct Summary {
    i64 tiles = 0;
    i64 used_rows = 0;
    i64 longest_row = 0;
  };
  Summary summary() const;

 private:
  i64 tiles_in_block(i64 block_col) const;

  Mask mask_;
  Shape tile_;
  std::span<const i32> block_index_;
};

// The largest power of two, up to `most`, that divides `side`.
int tile_side(i64 side, int most);

// The lengths, up to 8, that cut a block's side into parts as equal as can be.
std::set<int> even_cuts(i64 side);

}  // namespace maskforge
