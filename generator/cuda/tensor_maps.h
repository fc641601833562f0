// The TMA descriptors of the linear operation's operands, in the 16-bit types and FP8.
#pragma once

#include "generator/linear_family.h"

namespace maskforge {

// The block as the values hold it.
Shape stored_block(const LinearProblem& problem);

// A device with TMA, a 16-bit type, and X and W within what TMA can address.
bool suits_tma(const LinearProblem& problem);

// A box's rows are swizzled at their own length, which must be 32, 64 or 128 bytes.
TensorMapArgument matrix_map(int buffer, Quantity rows, i64 cols, Quantity stride, Shape box,
                             int element_bytes = 2);

// An operand with a row for each token. Requires that the rows do not overlap.
TensorMapArgument token_map(KernelBuilder& kernel, int buffer, int stride, i64 cols, Shape box,
                            int element_bytes = 2);

// kernels::TokenMaps for X, with boxes of a tile of tokens.
void add_x_maps(KernelBuilder& kernel, const LinearProblem& problem, Shape box);

// The BSR values, read in place as one tall matrix of block rows.
TensorMapArgument values_map(const LinearProblem& problem, const kernels::TileShape& tile);

}  // namespace maskforge
