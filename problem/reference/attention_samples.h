// The tuner's test case for attention with a mod.
#pragma once

#include "problem/ops/attention.h"

namespace maskforge {

// With full lists, the test case has one partial block in each block row.
inline bool is_partial_in_test(const Mask& mask, i64 block_row, i64 block_col) {
  return mask.columns(block_row).back() == block_col;
}

// Takes the case that has no mod. A mod can make every score differ, so this gives it operands, and
// computes only some rows of each output. The others are not checked.
void apply_mod(const Attention& operation, TestCase& test);

}  // namespace maskforge
