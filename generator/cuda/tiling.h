#pragma once

#include <set>

#include "base/basics.h"
#include "maskforge/mask.h"

namespace maskforge {

// A mask's stored blocks, cut into the tiles that a kernel works on. Tiles that lie wholly past a
// ragged edge are left out.
class Tiling {
 public:
  struct Tile {
    i64 col;     // in tiles
    i64 offset;  // of its first element in the values
  };

  // The tile's sides must divide the block's. Without `slots`, the blocks lie in BSR order.
  Tiling(Mask mask, Shape tile, std::span<const i32> slots = {}, bool transposed = false)
      : mask_(std::move(mask)), tile_(tile), slots_(slots), transposed_(transposed) {}

  Shape tile() const { return tile_; }
  i64 rows() const { return ceil_div(mask_.shape().rows, tile_.rows); }
  i64 length(i64 row) const;
  std::vector<Tile> tiles(i64 row) const;

 private:
  i64 tiles_in_block(i64 block_col) const;

  Mask mask_;
  Shape tile_;
  std::span<const i32> slots_;
  bool transposed_;  // the values hold each block's transpose
};

// The largest power of two, up to `maximum`, that divides `side`.
int tile_side(i64 side, int maximum);

// The lengths, up to 8, that cut a block's side into parts as equal as can be.
std::set<int> even_lengths(i64 side);

}  // namespace maskforge
