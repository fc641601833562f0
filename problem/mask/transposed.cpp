#include "problem/mask/transposed.h"

#include <numeric>

namespace maskforge {

Transposed transposed(const Mask& mask) {
  std::vector<i64> starts(mask.grid().cols + 1);
  for (const i32 col : mask.columns()) ++starts[col + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<i64> next = starts;
  std::vector<i32> rows(mask.blocks());
  std::vector<i32> block_index(mask.blocks());
  i32 block = 0;
  for (i32 row = 0; row < mask.grid().rows; ++row) {
    for (const i32 col : mask.columns(row)) {
      rows[next[col]] = row;
      block_index[next[col]++] = block++;
    }
  }
  const auto swapped = [](Shape shape) { return Shape{shape.cols, shape.rows}; };
  return {{swapped(mask.shape()), swapped(mask.block()), std::move(starts), std::move(rows)},
          std::move(block_index)};
}

}  // namespace maskforge
