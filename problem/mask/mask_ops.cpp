#include "problem/mask/mask_ops.h"

#include <algorithm>

#include "base/limits.h"

namespace maskforge {
namespace {

// The blocks of size `to` that block `index` of size `from` overlaps, along an axis of `length`.
Range overlapped(i64 index, i64 from, i64 to, i64 length) {
  // Positions fit in 32 bits, where division is much faster.
  const auto block_at = [to](i64 place) { return static_cast<u32>(place) / static_cast<u32>(to); };
  return {block_at(index * from), block_at(std::min(length, (index + 1) * from) - 1) + 1};
}

// Calls `visit` with each block row and its covering columns, which are in no order.
template <class Visit>
void visit_cover(const PatternView& pattern, Shape block, Visit visit) {
  check_extent("block", block);
  const Shape grid = grid_of(pattern.shape, block);
  std::vector<bool> seen(grid.cols);
  std::vector<i32> columns;
  for (i64 row = 0; row < grid.rows; ++row) {
    const Range old_rows = overlapped(row, block.rows, pattern.block.rows, pattern.shape.rows);
    for (i64 old_row = old_rows.begin; old_row < old_rows.end; ++old_row) {
      for (const i32 old_col : pattern.row(old_row)) {
        const Range cols = overlapped(old_col, pattern.block.cols, block.cols, pattern.shape.cols);
        for (i64 col = cols.begin; col < cols.end; ++col) {
          if (!seen[col]) columns.push_back(static_cast<i32>(col));
          seen[col] = true;
        }
      }
    }
    visit(row, columns);
    for (const i32 col : columns) seen[col] = false;
    columns.clear();
  }
}

}  // namespace

Mask reblock(const Mask& mask, Shape block) {
  return block == mask.block() ? mask : reblock(PatternView(mask), block);
}

Mask reblock(const PatternView& pattern, Shape block) {
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  visit_cover(pattern, block, [&](i64 /*row*/, std::vector<i32>& found) {
    if (!std::ranges::is_sorted(found)) std::ranges::sort(found);
    columns.insert(columns.end(), found.begin(), found.end());
    row_start.push_back(std::ssize(columns));
    check_blocks(row_start.back());
  });
  return {pattern.shape, block, std::move(row_start), std::move(columns)};
}

Cover cover_of(const PatternView& pattern, Shape block) {
  Cover cover;
  visit_cover(pattern, block, [&](i64 row, const std::vector<i32>& found) {
    const i64 height = std::min(block.rows, pattern.shape.rows - row * block.rows);
    cover.blocks += std::ssize(found);
    for (const i64 col : found) {
      cover.elements += height * std::min(block.cols, pattern.shape.cols - col * block.cols);
    }
  });
  return cover;
}

Shape used_extent(const Mask& mask) {
  std::vector<bool> used(mask.grid().cols);
  for (const i32 col : mask.columns()) used[col] = true;
  i64 rows = 0;
  for (i64 row = 0; row < mask.grid().rows; ++row) rows += mask.columns(row).empty() ? 0 : 1;
  return {std::min(mask.shape().rows, rows * mask.block().rows),
          std::min(mask.shape().cols, std::ranges::count(used, true) * mask.block().cols)};
}

Mask with_block(const PatternView& grid, Shape block) {
  check_extent("block", block);
  const Shape counts = grid_of(grid.shape, grid.block);
  return {{counts.rows * block.rows, counts.cols * block.cols},
          block,
          {grid.row_start.begin(), grid.row_start.end()},
          {grid.columns.begin(), grid.columns.end()}};
}

}  // namespace maskforge
