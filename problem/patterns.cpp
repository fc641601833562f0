#include <algorithm>
#include <cmath>

#include "maskforge/mask.h"
#include "problem/limits.h"
#include "problem/random.h"

namespace maskforge {
namespace {

// `count` distinct numbers below `bound`, ascending, in time and memory that follow `count`.
std::vector<i64> sample(i64 bound, i64 count, Random& random) {
  std::vector<i64> chosen;
  chosen.reserve(count);
  if (count > bound / 4) {
    for (i64 number = 0; number < bound; ++number) {
      if (random.below(bound - number) < count - std::ssize(chosen)) chosen.push_back(number);
    }
  }
  while (std::ssize(chosen) < count) {
    const auto kept = std::ssize(chosen);
    while (std::ssize(chosen) < count) chosen.push_back(random.below(bound));
    std::sort(chosen.begin() + kept, chosen.end());
    std::inplace_merge(chosen.begin(), chosen.begin() + kept, chosen.end());
    chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
  }
  return chosen;
}

}  // namespace

Mask Mask::uniform(Shape shape, Shape block, double density, u64 seed) {
  check_extent("shape", shape);
  check_extent("block", block);
  if (!(density >= 0 && density <= 1))
    refuse("the density is {}, but must be from 0 to 1", density);
  const Shape grid{ceil_div(shape.rows, block.rows), ceil_div(shape.cols, block.cols)};
  const i64 count = std::llround(density * static_cast<double>(grid.rows * grid.cols));
  check_stored_blocks(count, block);

  Random random(seed);
  std::vector<i64> row_start(grid.rows + 1);
  std::vector<i32> columns;
  columns.reserve(count);
  for (const i64 place : sample(grid.rows * grid.cols, count, random)) {
    ++row_start[place / grid.cols + 1];
    columns.push_back(static_cast<i32>(place % grid.cols));
  }
  for (i64 row = 0; row < grid.rows; ++row) row_start[row + 1] += row_start[row];
  return {shape, block, std::move(row_start), std::move(columns)};
}

}  // namespace maskforge
