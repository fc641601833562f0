// The stated limits on input. docs/masks.md lists them for users.
#pragma once

#include "problem/basics.h"

namespace maskforge {

constexpr i64 kMaxDimension = i64{1} << 26;
constexpr i64 kMaxBlocks = i64{1} << 28;
constexpr i64 kMaxStoredValues = i64{1} << 35;
constexpr i64 kMaxBatch = i64{1} << 30;
constexpr i64 kMaxTuningBatch = i64{1} << 20;
constexpr i64 kMaxStride = i64{1} << 32;
constexpr i64 kMaxOperandElements = i64{1} << 48;

// `what` is "shape" or "block".
void check_extent(std::string_view what, Shape extent);

void check_stored_blocks(i64 blocks, Shape block);

}  // namespace maskforge
