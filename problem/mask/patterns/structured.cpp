#include <algorithm>

#include "base/limits.h"
#include "maskforge/patterns.h"
#include "problem/mask/patterns/builder.h"

namespace maskforge::patterns {

Mask banded(Shape shape, Shape block, i64 width) {
  check_count("width", width, 0, kMaxDimension);
  return from_ranges(shape, block, [&](i64 block_row, std::vector<Range>& ranges) {
    const Range rows = rows_of(block_row, shape, block);
    ranges.push_back(covering({rows.begin * shape.cols / shape.rows - width,
                               ceil_div(rows.end * shape.cols, shape.rows) + width},
                              block));
  });
}

Mask block_diagonal(Shape shape, Shape block, i64 groups) {
  const Shape grid = checked_grid(shape, block);
  check_count("number of groups", groups, 1, std::min(grid.rows, grid.cols));
  return from_ranges(shape, block, [&](i64 block_row, std::vector<Range>& ranges) {
    const i64 group = block_row * groups / grid.rows;
    ranges.push_back(
        {ceil_div(group * grid.cols, groups), ceil_div((group + 1) * grid.cols, groups)});
  });
}

}  // namespace maskforge::patterns
