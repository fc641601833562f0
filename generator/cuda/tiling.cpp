#include "generator/cuda/tiling.h"

#include <algorithm>
#include <numeric>

namespace maskforge {

i64 Tiling::tiles_in_block(i64 block_col) const {
  const i64 width = mask_.block().cols;
  return ceil_div(std::min(width, mask_.shape().cols - block_col * width), tile_.cols);
}

i64 Tiling::length(i64 row) const {
  const auto columns = mask_.columns(row * tile_.rows / mask_.block().rows);
  if (columns.empty()) return 0;
  return (std::ssize(columns) - 1) * (mask_.block().cols / tile_.cols) +
         tiles_in_block(columns.back());
}

std::vector<Tiling::Tile> Tiling::tiles(i64 row) const {
  const Shape block = mask_.block();
  const i64 block_row = row * tile_.rows / block.rows;
  const i64 inner_row = row * tile_.rows % block.rows;
  i64 index = mask_.row_start()[block_row];
  std::vector<Tile> found;
  for (const i64 block_col : mask_.columns(block_row)) {
    const i64 slot = slots_.empty() ? index : slots_[index];
    const i64 width = tiles_in_block(block_col) * tile_.cols;
    for (i64 col = 0; col < width; col += tile_.cols) {
      found.push_back({(block_col * block.cols + col) / tile_.cols,
                       transposed_ ? (slot * block.cols + col) * block.rows + inner_row
                                   : (slot * block.rows + inner_row) * block.cols + col});
    }
    ++index;
  }
  return found;
}

int tile_side(i64 side, int maximum) { return static_cast<int>(std::gcd(side, maximum)); }

std::set<int> even_lengths(i64 side) {
  std::set<int> lengths;
  for (const i64 maximum : {1, 2, 4, 8})
    lengths.insert(static_cast<int>(ceil_div(side, ceil_div(side, maximum))));
  return lengths;
}

}  // namespace maskforge
