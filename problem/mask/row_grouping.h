// Low blocks waste most of a tensor core's tile, unless their neighbours use the same columns.
#pragma once

#include "base/basics.h"
#include "maskforge/mask.h"

namespace maskforge {

// An order of the block rows in which each run that fills a tile's height touches few tiles. A
// ragged last row stays last. Empty if block rows do not make up a tile, or if the mask is too
// large to order quickly.
std::vector<i32> group_block_rows(const Mask& mask, Shape tile);

Mask reorder_rows(const Mask& mask, std::span<const i32> order);

}  // namespace maskforge
