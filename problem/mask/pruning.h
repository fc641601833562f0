// Pruning by block magnitude.
#pragma once

#include "problem/mask/assembly.h"
#include "problem/mask/matrix.h"

namespace maskforge {

// Wide enough for the square of any f64.
using SquareSums = std::vector<long double>;

// Keeps the round(density x all blocks) blocks of the largest sums, but none whose sum is 0.
Assembly largest_blocks(const Mask& mask, const SquareSums& sums, double density);

// The same for a file's entries and the mask that mask_of gave, in memory that follows the entries.
Mask pruned_mask(const Matrix& matrix, const Mask& mask, bool grid, double density);

// The entries that lie in the stored blocks of `mask`.
Matrix entries_within(const Matrix& matrix, const Mask& mask, bool grid);

}  // namespace maskforge
