// Masks made from other masks.
#pragma once

#include "base/basics.h"
#include "maskforge/mask.h"

namespace maskforge {

// A view of stored blocks that need not be a Mask, with its hash and its limits.
struct PatternView {
  PatternView(const Mask& mask)
      : shape(mask.shape()),
        block(mask.block()),
        row_start(mask.row_start()),
        columns(mask.columns()) {}
  // Of single elements.
  PatternView(Shape extent, std::span<const i64> starts, std::span<const i32> indices)
      : shape(extent), row_start(starts), columns(indices) {}

  std::span<const i32> row(i64 index) const {
    return columns.subspan(row_start[index], row_start[index + 1] - row_start[index]);
  }

  Shape shape;
  Shape block{1, 1};
  std::span<const i64> row_start;
  std::span<const i32> columns;
};

constexpr Shape grid_of(Shape shape, Shape block) {
  return {ceil_div(shape.rows, block.rows), ceil_div(shape.cols, block.cols)};
}

constexpr bool is_ragged(Shape shape, Shape block) {
  return shape.rows % block.rows != 0 || shape.cols % block.cols != 0;
}

// Stores each block of the new shape that overlaps a stored block.
Mask reblock(const Mask& mask, Shape block);
Mask reblock(const PatternView& pattern, Shape block);

// What reblock would store.
struct Cover {
  i64 blocks = 0;
  i64 elements = 0;  // of those blocks, within the matrix
};
Cover cover_of(const PatternView& pattern, Shape block);

// Each block of `grid` becomes one of the given shape.
Mask with_block(const PatternView& grid, Shape block);

// How many rows, and how many columns, some stored block covers.
Shape used_extent(const Mask& mask);

inline i64 stored_values(const Mask& mask) {
  return mask.blocks() * mask.block().rows * mask.block().cols;
}

}  // namespace maskforge
