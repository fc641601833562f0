// Masks made from other masks.
#pragma once

#include "maskforge/mask.h"
#include "problem/basics.h"

namespace maskforge {

// Stores each block of the new shape that overlaps a stored block.
Mask reblock(const Mask& mask, Shape block);

// The largest block shape at which no element would have to be added.
Shape natural_block(const Mask& elements);

// Each block of `grid` becomes one of the given shape.
Mask with_block(const Mask& grid, Shape block);

inline i64 stored_values(const Mask& mask) {
  return mask.blocks() * mask.block().rows * mask.block().cols;
}

}  // namespace maskforge
