// The panel kernel's config and the format of its tables.
#pragma once

#include "templates/common/config.cuh"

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

constexpr int kRingBytes = 222 * 1024;
constexpr int kRingAlignment = 1024;

struct PanelConfig : LinearConfig {
  int tile_rows;  // a tile is the part of one stored block that one copy brings
  int tile_cols;
  int tiles_across;  // a stored block, as the values hold it
  int panel_cols;    // of X, in one copy
  int group;         // rows whose accumulators a CTA holds
  int tokens;        // of a CTA
  int warpgroups;    // that multiply
  Feed feed;
  Sharing sharing;
  bool fp8 = false;  // X and W
  bool fp8_output = false;
  int tiles_per_block = 1;

  // A row of the group is a stack of tile rows that make one output together: those of G and U, or
  // the neighbours that share a scale or a head.
  constexpr int stack() const { return epilogue.sides() * outputs() / tile_rows; }
  constexpr int slots() const { return group * stack(); }
  constexpr int value_bytes() const { return fp8 ? 1 : 2; }
  constexpr int cluster() const { return sharing == Sharing::none ? 1 : 2; }
  constexpr int groups_per_job() const { return sharing == Sharing::x ? 2 : 1; }
  constexpr int cluster_tokens() const { return sharing == Sharing::w ? 2 * tokens : tokens; }
  constexpr int threads() const { return 128 * (warpgroups + 1); }
  constexpr int tiles_per_panel() const { return panel_cols / tile_cols; }
  constexpr int bits_per_panel() const { return slots() * tiles_per_panel(); }
  constexpr int x_bytes() const { return tokens * panel_cols * value_bytes(); }
  constexpr int panel_bytes() const { return x_bytes() + (fp8 ? kRingAlignment : 0); }  // scales
  constexpr int tile_bytes() const { return tile_rows * tile_cols * value_bytes(); }
  constexpr TileShape tile() const { return {tile_rows, tile_cols, w_transposed, value_bytes()}; }
  constexpr int outputs() const {
    return fp8_output ? kFp8Group : rope.exists() ? rope.head_size : tile_rows;
  }  // of a row
  constexpr int y_bytes() const { return fp8_output ? 1 : 2; }
  constexpr int output_bytes() const { return tokens * outputs() * y_bytes(); }
  // Rows in one output step. Behind them lie the addends of each: the lines of the bias, one of the
  // next norm's weight, and the tokens' scales, which only the first row has.
  constexpr int output_rows() const {
    return const_min(const_min(group, 16), const_max(1, 32 * 1024 / output_bytes()));
  }
  constexpr int line_bytes() const { return const_max(128, outputs() * 2); }
  constexpr int lines() const { return epilogue.bias_lines() + (next_norm == Norm::none ? 0 : 1); }
  constexpr int scales_bytes() const {
    return epilogue.norm == Norm::none ? 0 : statistics_lines(epilogue.norm) * tokens * 4;
  }
  constexpr int addends_pitch() const {
    return lines() * line_bytes() + (scales_bytes() + 127) / 128 * 128;
  }
  constexpr int output_box_cols() const { return const_min(outputs(), 128 / y_bytes()); }

  // Each warpgroup takes this share of every tile row.
  constexpr int warpgroup_rows() const { return feed == Feed::transposed ? 64 : tile_rows; }
  constexpr int row_parts() const { return tile_rows / warpgroup_rows(); }
  constexpr int warpgroup_tokens() const { return tokens * row_parts() / warpgroups; }
  constexpr int accumulators_per_row() const { return warpgroup_tokens() * warpgroup_rows() / 128; }
  // An FP8 product goes to accumulators of its own, and is then scaled. So many slabs' are under
  // way.
  constexpr int slabs_at_once() const {
    return (slots() + 1) * accumulators_per_row() + 36 <= consumer_registers(warpgroups)
               ? warpgroup_tokens() / 64
               : 1;
  }
};

// The table `steps` holds what each group does for one tile of tokens. A step fits a warp, a word
// to a lane: kStepHeadWords of head, and then its list.
//   multiply: {tile bits 0-31, tile bits 32-63, StepInfo}, then a Copy for each panel and tile
//   output:   {0, 0, StepInfo}, then the first column of Y for each store
// Tile bit ((panel * tiles_per_panel + part) * stack + layer) * group + row says that the step's
// next tile belongs to that part of the panel, and to that layer of that row of the group. The
// table ends in a warp of spare words.
constexpr int kStepHeadWords = 3;
constexpr int kMaxStepList = kWarpSize - kStepHeadWords;
constexpr int kMaxStepBytes = kRingBytes / 3;

// The n-th output step in a row takes the accumulators of the group's rows from n * output_rows()
// on. A step of zeros is an output that leaves the accumulators alone, and stores one tile of zeros
// many times.
enum class StepKind : u32 { multiply, zeros, output, last_output, exit };

struct StepInfo {
  u32 word;

  static constexpr StepInfo of(StepKind kind, u32 first_count, u32 second_count) {
    return {static_cast<u32>(kind) | first_count << 8 | second_count << 16};
  }
  constexpr StepKind kind() const { return static_cast<StepKind>(word & 255); }
  constexpr int panels() const { return word >> 8 & 255; }
  constexpr int tiles() const { return word >> 16; }
  constexpr int rows() const { return panels(); }
  constexpr int stores() const { return tiles(); }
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

// The schedule. The table `entries` gives each CTA `entries_per_cta` of these: the steps that it
// runs, ascending by token, each with its offset in the ring of shared memory. The last is always
// ScheduleEntry::end(), and `entry_counts` says how many come before the first such, or 1 if none
// do. The lists cover `round_tokens` tokens; a longer batch repeats them, and a CTA stops at the
// first entry past the end of the batch.
struct alignas(8) ScheduleEntry {
  static constexpr u32 kNoTokenTile = 511;
  u32 step;  // where it starts in `steps`
  u32 word;

  static constexpr ScheduleEntry of(u32 step, u32 token_tile, u32 offset, u32 wait_mask) {
    return {step, token_tile << 23 | wait_mask << 8 | offset / kRingAlignment};
  }
  static constexpr ScheduleEntry end() { return of(0, kNoTokenTile, 0, 0); }
  constexpr u32 token_tile() const { return word >> 23; }
  constexpr u32 offset() const { return (word & 255) * kRingAlignment; }
  // Bit i says that the entry i + 1 before this one must have left the ring.
  constexpr u32 wait_mask() const { return word >> 8 & 0x7fff; }
};
// The table `heads` repeats the step of each producer warp's first entry, in a warp of words, so
// that the two are read at once.
constexpr int kProducerWarps = 3;
// An entry always waits for those that are this far back or farther.
constexpr int kMaxWaitDistance = 16;

}  // namespace kernels
