// Masks cut from others or joined, with a record of where each block came from.
#pragma once

#include "base/names.h"
#include "problem/mask/mask_ops.h"

namespace maskforge {

constexpr std::string_view noun_of(Axis /*any*/) { return "axis"; }

constexpr i64 along(Axis axis, Shape shape) { return axis == Axis::rows ? shape.rows : shape.cols; }

// Neighbouring stored blocks of one of the parts.
struct BlockRun {
  std::size_t part;
  Range blocks;
};

struct Assembly {
  Mask mask;
  std::vector<BlockRun> runs;  // in the order of the mask's blocks
};

// Refuses a range that is empty, or reaches outside the shape.
void check_range(Shape shape, Axis axis, Range range);

Assembly slice_blocks(const Mask& mask, Axis axis, Range range);
Assembly concat_blocks(const std::vector<Mask>& parts, Axis axis);

// Keeps the `count` blocks of the highest scores above 0. Among equals, the earlier one stays.
Assembly best_blocks(const Mask& mask, std::span<const long double> scores, i64 count);

}  // namespace maskforge
