// Finding the block shape of a pattern of single elements.
#pragma once

#include "problem/mask_ops.h"

namespace maskforge {

// The largest block shape at which no element would have to be added.
Shape natural_block(const PatternView& elements);

// The same for trained weights, where a value inside a kept block is now and then zero by chance.
// If the exact block has a side of 1, the result is one whose stored blocks are at least 99% full.
Shape natural_block_of_weights(const PatternView& elements);

}  // namespace maskforge
