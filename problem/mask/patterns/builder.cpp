#include "problem/mask/patterns/builder.h"

#include <algorithm>

#include "base/limits.h"

namespace maskforge::patterns {
namespace {

// Calls `visit` with the parts of the ranges that lie in the grid, ascending and without overlap.
template <class Visit>
void visit_union(std::vector<Range>& ranges, i64 cols, Visit visit) {
  if (!std::ranges::is_sorted(ranges, {}, &Range::begin))
    std::ranges::sort(ranges, {}, &Range::begin);
  i64 done = 0;
  for (const Range range : ranges) {
    const Range fresh{std::max(done, range.begin), std::min(cols, range.end)};
    if (fresh.begin >= fresh.end) continue;
    visit(fresh);
    done = fresh.end;
  }
  ranges.clear();
}

}  // namespace

Shape checked_grid(Shape shape, Shape block) {
  check_extent("shape", shape);
  check_extent("block", block);
  return grid_of(shape, block);
}

void check_count(std::string_view what, i64 count, i64 min, i64 max) {
  if (count < min || count > max) {
    refuse("the {} is {}, but must be from {} to {}", what, count, min, max);
  }
}

Mask from_ranges(Shape shape, Shape block, const RowRanges& row_ranges) {
  const Shape grid = checked_grid(shape, block);
  std::vector<Range> ranges;
  i64 count = 0;
  for (i64 row = 0; row < grid.rows; ++row) {
    row_ranges(row, ranges);
    visit_union(ranges, grid.cols, [&](Range range) { count += range.end - range.begin; });
    if (count > kMaxBlocks) refuse("the mask has more blocks than the limit of {}", kMaxBlocks);
  }
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  columns.reserve(count);
  for (i64 row = 0; row < grid.rows; ++row) {
    row_ranges(row, ranges);
    visit_union(ranges, grid.cols, [&](Range range) {
      for (i64 col = range.begin; col < range.end; ++col) columns.push_back(static_cast<i32>(col));
    });
    row_start.push_back(std::ssize(columns));
  }
  return {shape, block, std::move(row_start), std::move(columns)};
}

Range rows_of(i64 block_row, Shape shape, Shape block) {
  return {block_row * block.rows, std::min(shape.rows, (block_row + 1) * block.rows)};
}

Range covering(Range cols, Shape block) {
  const i64 begin = std::max<i64>(cols.begin, 0);
  return begin < cols.end ? Range{begin / block.cols, ceil_div(cols.end, block.cols)} : Range{};
}

}  // namespace maskforge::patterns
