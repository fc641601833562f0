#include "problem/mask_ops.h"

#include <algorithm>
#include <numeric>

#include "problem/limits.h"

namespace maskforge {
namespace {

struct Range {
  i64 first;
  i64 last;
};

// The blocks of size `to` that block `index` of size `from` overlaps, along an axis of `length`.
Range overlapped(i64 index, i64 from, i64 to, i64 length) {
  return {index * from / to, (std::min(length, (index + 1) * from) - 1) / to};
}

}  // namespace

Mask reblock(const Mask& mask, Shape block) {
  if (block == mask.block()) return mask;
  check_extent("block", block);
  const Shape shape = mask.shape();
  const Shape old = mask.block();
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  std::vector<i64> last_row_of(ceil_div(shape.cols, block.cols), -1);
  for (i64 row = 0; row < ceil_div(shape.rows, block.rows); ++row) {
    const Range old_rows = overlapped(row, block.rows, old.rows, shape.rows);
    for (i64 old_row = old_rows.first; old_row <= old_rows.last; ++old_row) {
      for (const i32 old_col : mask.columns(old_row)) {
        const Range cols = overlapped(old_col, old.cols, block.cols, shape.cols);
        for (i64 col = cols.first; col <= cols.last; ++col) {
          if (std::exchange(last_row_of[col], row) != row) columns.push_back(static_cast<i32>(col));
        }
      }
    }
    std::sort(columns.begin() + row_start.back(), columns.end());
    row_start.push_back(std::ssize(columns));
    check_stored_blocks(row_start.back(), block);
  }
  return {shape, block, std::move(row_start), std::move(columns)};
}

Shape natural_block(const Mask& elements) {
  // Every place where the pattern changes must be a block's edge.
  const Shape shape = elements.shape();
  Shape block;
  for (i64 row = 0; row < shape.rows; ++row) {
    const auto cols = elements.columns(row);
    if (row > 0 && !std::ranges::equal(cols, elements.columns(row - 1))) {
      block.rows = std::gcd(block.rows, row);
    }
    for (std::size_t i = 0; i < cols.size(); ++i) {
      const i64 end = cols[i] + 1;
      if (i == 0 || cols[i - 1] + 1 != cols[i]) block.cols = std::gcd(block.cols, cols[i]);
      if (i + 1 == cols.size() ? end != shape.cols : cols[i + 1] != end) {
        block.cols = std::gcd(block.cols, end);
      }
    }
  }
  // Along an axis without changes any size is exact; this one suits every kernel.
  constexpr i64 kUnconstrained = 128;
  return {block.rows > 0 ? block.rows : std::min(shape.rows, kUnconstrained),
          block.cols > 0 ? block.cols : std::min(shape.cols, kUnconstrained)};
}

Mask with_block(const Mask& grid, Shape block) {
  check_extent("block", block);
  return {{grid.grid().rows * block.rows, grid.grid().cols * block.cols},
          block,
          {grid.row_start().begin(), grid.row_start().end()},
          {grid.columns().begin(), grid.columns().end()}};
}

}  // namespace maskforge
