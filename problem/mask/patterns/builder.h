// What the pattern generators share.
#pragma once

#include <functional>

#include "problem/mask/mask_ops.h"

namespace maskforge::patterns {

// Refuses a bad shape or block.
Shape checked_grid(Shape shape, Shape block);

void check_count(std::string_view what, i64 count, i64 min, i64 max);

// Appends the ranges of block columns that a block row stores. They may overlap, and reach past
// the grid.
using RowRanges = std::function<void(i64 block_row, std::vector<Range>& ranges)>;

// Counts before it allocates, so that a mask over the limits is refused at once.
Mask from_ranges(Shape shape, Shape block, const RowRanges& row_ranges);

// The elements of one block row.
Range rows_of(i64 block_row, Shape shape, Shape block);

// The block columns that hold these columns.
Range covering(Range cols, Shape block);

// Adds `count` blocks to each block row, or as many as fit.
Mask with_random_blocks(const Mask& mask, i64 count, u64 seed);

}  // namespace maskforge::patterns
