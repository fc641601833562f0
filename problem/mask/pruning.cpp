#include "problem/mask/pruning.h"

#include <algorithm>
#include <cmath>

#include "base/limits.h"

namespace maskforge {

Assembly largest_blocks(const Mask& mask, const SquareSums& sums, double density) {
  check_share("density", density);
  if (std::ranges::any_of(sums, [](long double sum) { return std::isnan(sum); })) {
    refuse("the weights hold a NaN, which has no magnitude");
  }
  const auto all = static_cast<double>(mask.grid().rows * mask.grid().cols);
  return best_blocks(mask, sums, std::llround(density * all));
}

Mask pruned_mask(const Matrix& matrix, const Mask& mask, bool grid, double density) {
  SquareSums sums(mask.blocks());
  const auto add = [&](i64 block, i64 entry) {
    const long double value = matrix.value(entry);
    sums[block] += value * value;
  };
  if (grid) {
    for (i64 entry = 0; entry < mask.blocks(); ++entry) add(entry, entry);
  } else {
    const i64 area = mask.block().rows * mask.block().cols;
    visit_block_places(matrix, mask, [&](i64 place, i64 entry) { add(place / area, entry); });
  }
  return largest_blocks(mask, sums, density).mask;
}

Matrix entries_within(const Matrix& matrix, const Mask& mask, bool grid) {
  const Shape block = grid ? Shape{1, 1} : mask.block();
  Matrix kept{.shape = matrix.shape, .traits = matrix.traits};
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    const auto stored = mask.columns(row / block.rows);
    for (i64 entry = matrix.row_start[row]; entry < matrix.row_start[row + 1]; ++entry) {
      if (!std::ranges::binary_search(stored, matrix.columns[entry] / block.cols)) continue;
      kept.columns.push_back(matrix.columns[entry]);
      if (!matrix.values.empty()) kept.values.push_back(matrix.values[entry]);
    }
    kept.row_start.push_back(std::ssize(kept.columns));
  }
  return kept;
}

}  // namespace maskforge
