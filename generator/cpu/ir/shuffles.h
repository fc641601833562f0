// Moves between the lanes of vectors, whose lengths must be powers of two.
#pragma once

#include "generator/cpu/ir/ir.h"

namespace maskforge::cpu {

// Of a square: as many vectors as each has lanes.
Values transpose(Values rows);

// The same for a square in memory. Loads then do the moves that cost most.
Values load_transposed(std::span<const Pointer> rows);

// The first lane of every vector, then the second of every vector, and so on, in as many vectors.
Values interleave(Values vectors);

// Adds up each run of `segment` lanes, a power of two. The sums come in order, in as few vectors as
// hold them; any lanes after them are undefined.
Values sum_segments(Values vectors, int segment);

}  // namespace maskforge::cpu
