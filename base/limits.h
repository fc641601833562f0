// The stated limits on input. docs/masks.md lists them for users.
#pragma once

#include "base/basics.h"

namespace maskforge {

constexpr i64 kMaxDimension = i64{1} << 26;
constexpr i64 kMaxBlocks = i64{1} << 28;
constexpr i64 kMaxStoredValues = i64{1} << 35;
constexpr i64 kMaxBatch = i64{1} << 30;
constexpr i64 kMaxTuningBatch = i64{1} << 20;
constexpr i64 kMaxStride = i64{1} << 32;
constexpr i64 kMaxOperandElements = i64{1} << 48;

// Files.
constexpr i64 kMaxEntries = i64{1} << 31;  // stored in one matrix
constexpr i64 kMaxLineBytes = i64{1} << 31;
constexpr i64 kMaxWrittenEntries = i64{1} << 31;        // of a dense format
constexpr i64 kMaxWrittenSparseEntries = i64{1} << 28;  // keeps a .npz file below 4 GiB
constexpr i64 kMaxJsonBytes = 100'000'000;
constexpr i64 kMaxJsonValues = i64{1} << 19;
constexpr i64 kMaxJsonDepth = 32;
constexpr i64 kMaxShards = 4096;

// `what` is "shape" or "block".
void check_extent(std::string_view what, Shape extent);

// The first is for any mask, and the second for one that weights are stored under.
void check_blocks(i64 blocks);
void check_stored_values(i64 blocks, Shape block);

// A number from 0 to 1.
void check_share(std::string_view what, double share);

void check_entries(i64 entries);
void check_written_entries(i64 entries, i64 limit);

}  // namespace maskforge
