// The panel kernel's config and the format of its tables.
#pragma once

#include "templates/config.cuh"

namespace kernels {

// How the operands reach the tensor cores. Shared memory delivers 128 bytes a clock, which is less
// than narrow products ask for, so the best choice depends on the tile.
enum class Feed {
  shared,      // X is the A operand, read from shared memory for every tile of W
  registers,   // X is the A operand, read once for all the tiles of a panel
  transposed,  // W is the A operand, and the tokens are the instruction's width
};

// What the two CTAs of a cluster load once for both.
enum class Sharing {
  none,  // no cluster
  x,     // equal tokens and different groups
  w,     // equal groups and different tokens
};

constexpr int kRingBytes = 224 * 1024;
constexpr int kRingAlignment = 1024;
constexpr int kRingSlots = kWarpSize;
constexpr int kPanelSharedBytes = kRingBytes + 3072;

struct PanelConfig {
  Element element;
  Epilogue epilogue;
  int tile_rows;  // a tile is the part of one stored block that one copy brings
  int tile_cols;
  int tiles_across;  // a stored block
  int panel_cols;    // of X, in one copy
  int group;         // tile rows whose sums a CTA holds
  int tokens;        // of a CTA
  int warpgroups;    // that multiply
  Feed feed;
  Sharing sharing;
  int lag;

  constexpr int cluster() const { return sharing == Sharing::none ? 1 : 2; }
  constexpr int threads() const { return 128 * (warpgroups + 1); }
  constexpr int tiles_per_panel() const { return panel_cols / tile_cols; }
  constexpr int bits_per_panel() const { return group * tiles_per_panel(); }
  constexpr int panel_bytes() const { return tokens * panel_cols * 2; }
  constexpr int tile_bytes() const { return tile_rows * tile_cols * 2; }
  constexpr int output_bytes() const { return tokens * tile_rows * 2; }
  constexpr int bias_bytes() const { return epilogue.bias ? tile_rows * 2 : 0; }
  constexpr int output_box_cols() const { return least(tile_rows, 64); }

  // Each warpgroup takes this share of every tile row.
  constexpr int warpgroup_rows() const { return feed == Feed::transposed ? 64 : tile_rows; }
  constexpr int row_parts() const { return tile_rows / warpgroup_rows(); }
  constexpr int warpgroup_tokens() const { return tokens * row_parts() / warpgroups; }
  constexpr int sums_per_row() const { return warpgroup_tokens() * warpgroup_rows() / 128; }

  // The helper warpgroup hands the registers it does not need to the consumers.
  static constexpr int kHelperRegisters = 40;
  constexpr int consumer_registers() const {
    return warpgroups <= 2 ? 232 : warpgroups == 3 ? 152 : 104;
  }
};

// The table `programs` holds one list of steps for each group. A step is kStepHeadWords words
//   multiply: {tile bits 0-31, tile bits 32-63, StepInfo}, then a Copy per panel and per tile
//   output:   {first column of Y or kNoColumn, 0, StepInfo}
// Tile bit (panel * tiles_per_panel + part) * group + row says that the step's next tile belongs
// to that row of the group and that part of the panel. A step fits a warp, a word to a lane.
constexpr int kStepHeadWords = 3;
constexpr int kMaxStepCopies = kWarpSize - kStepHeadWords;
constexpr int kMaxStepBytes = kRingBytes / 3;
constexpr u32 kNoColumn = 0xffffffffU;

// The n-th output step in a row takes the sums of the group's n-th row.
enum class StepKind : u32 { multiply, output, exit };

struct StepInfo {
  static constexpr u32 kClearsSums = 1U << 2;
  static constexpr u32 kEndsProgram = 1U << 3;
  u32 word;

  static constexpr StepInfo of(StepKind kind, u32 panels, u32 tiles, u32 span_bytes) {
    const u32 span = (span_bytes + kRingAlignment - 1) / kRingAlignment;
    return {static_cast<u32>(kind) | panels << 8 | tiles << 16 | span << 24};
  }
  constexpr StepKind kind() const { return static_cast<StepKind>(word & 3); }
  constexpr bool clears_sums() const { return (word & kClearsSums) != 0; }
  constexpr bool ends_program() const { return (word & kEndsProgram) != 0; }
  constexpr u32 panels() const { return word >> 8 & 255; }
  constexpr u32 tiles() const { return word >> 16 & 255; }
  // Ring space, which is equal in both CTAs of a cluster so that their rings stay alike.
  constexpr u32 span() const { return (word >> 24) * kRingAlignment; }
};

enum class CopyMode : u32 { own, for_pair, by_partner };

// The index counts panels of X, or tiles of the stored values in row-major order.
struct Copy {
  u32 word;

  static constexpr Copy of(u32 index, CopyMode mode) {
    return {index << 2 | static_cast<u32>(mode)};
  }
  constexpr u32 index() const { return word >> 2; }
  constexpr CopyMode mode() const { return static_cast<CopyMode>(word & 3); }
};

// Producers read this far ahead, so `programs` ends in a window of spare words.
constexpr int kWindowLines = 4;
constexpr int kWindowWords = kWindowLines * kWarpSize;

// The table `visits` gives each CTA `visits_per_cta` of these. They cover `round_tokens` tokens; a
// longer batch repeats them, and a visit past the end of the batch is skipped.
struct alignas(8) Visit {
  u32 token;
  u32 program;
};
constexpr u32 kNoToken = 1U << 30;

}  // namespace kernels
