#include <algorithm>
#include <cmath>

#include "base/limits.h"
#include "base/random.h"
#include "maskforge/patterns.h"
#include "problem/mask/patterns/builder.h"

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

Mask patterns::uniform(Shape shape, Shape block, double density, u64 seed) {
  const Shape grid = patterns::checked_grid(shape, block);
  check_share("density", density);
  const i64 count = std::llround(density * static_cast<double>(grid.rows * grid.cols));
  check_blocks(count);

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

Mask patterns::with_random_blocks(const Mask& mask, i64 count, u64 seed) {
  const Shape grid = mask.grid();
  const auto room_in = [&](i64 row) { return grid.cols - std::ssize(mask.columns(row)); };
  i64 blocks = mask.blocks();
  for (i64 row = 0; row < grid.rows; ++row) blocks += std::min(count, room_in(row));
  check_blocks(blocks);

  Random random(seed);
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  columns.reserve(blocks);
  for (i64 row = 0; row < grid.rows; ++row) {
    const auto old = mask.columns(row);
    i64 passed = 0;
    // Each draw is a rank among the row's free places.
    for (const i64 rank : sample(room_in(row), std::min(count, room_in(row)), random)) {
      while (passed < std::ssize(old) && old[passed] <= rank + passed)
        columns.push_back(old[passed++]);
      columns.push_back(static_cast<i32>(rank + passed));
    }
    columns.insert(columns.end(), old.begin() + passed, old.end());
    row_start.push_back(std::ssize(columns));
  }
  return {mask.shape(), mask.block(), std::move(row_start), std::move(columns)};
}

Mask patterns::equal_rows(Shape shape, Shape block, double density, u64 seed) {
  const Shape grid = checked_grid(shape, block);
  check_share("density", density);
  const i64 count = std::llround(density * static_cast<double>(grid.cols));
  check_blocks(count * grid.rows);
  return with_random_blocks({shape, block, std::vector<i64>(grid.rows + 1), {}}, count, seed);
}

}  // namespace maskforge
