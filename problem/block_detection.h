// Finding the block shape of a pattern of single elements.
#pragma once

#include "problem/mask_ops.h"

namespace maskforge {

// The largest block shape at which no element would have to be added.
Shape natural_block(const PatternView& elements);

// The same for trained weights, where values inside kept blocks are zero by chance: a few of a
// float type, and up to a quarter of quantised ones. Differs only if the exact block has a side
// of 1.
Shape natural_block_of_weights(const PatternView& elements);

}  // namespace maskforge
