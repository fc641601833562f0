// The configs of the kernels for 2:4 and for bitmaps, and the format of their tables. The tiles are
// described in problem/weights/fine.h.
#pragma once

#include "templates/linear/split_k_config.cuh"

namespace kernels {

constexpr int kTileSide = 64;
constexpr int kTileStrips = 4;  // of 16 rows
constexpr int kPanelRowBytes = 2 * kTileSide;
constexpr int kTileUnit = 16;  // bytes, in which tiles' offsets and sizes count

constexpr int kPlacesOffset = 4096;
constexpr int kTwoOfFourBytes = kPlacesOffset + 512;

constexpr int kStartsOffset = 512;
constexpr int kValuesOffset = kStartsOffset + 256;

// A CTA takes some slabs, the tile rows of W; in a gated layer G's, and then as many of U. Its work
// item counts steps. In the table `list`, a step is the number of a panel of X, and then each
// slab's tile there.
constexpr u32 kNoTile = ~0U;

struct FineConfig : SplitKConfig {
  bool bitmap;  // or else 2:4
  bool gaps;    // some step may lack a tile
  int slabs;
  int x_sharers;  // CTAs that have their steps and panels in common, each with slabs of its own
  int slices;     // take the steps in turn, each through a ring of its own
  int stages;     // of a ring

  constexpr int step_words() const { return 1 + slabs * x_sharers; }
  constexpr int side_slabs() const { return slabs / epilogue.sides(); }
  constexpr int panel_bytes() const { return tokens * kPanelRowBytes; }
  // A bitmap's tile may be full.
  constexpr int tile_bytes() const { return bitmap ? kValuesOffset + 8192 : kTwoOfFourBytes; }
  constexpr int stage_bytes() const { return panel_bytes() + slabs * tile_bytes(); }
  constexpr int all_stages() const { return slices * stages; }
  constexpr Staging staging() const {
    return {tile_rows, tokens, slices * epilogue.sides(), cluster, true};
  }

  // Shared memory starts with the panels of all stages, and then their tiles.
  constexpr int panel_offset(int stage) const { return stage * panel_bytes(); }
  constexpr int tile_offset(int stage, int slab) const {
    return all_stages() * panel_bytes() + (stage * slabs + slab) * tile_bytes();
  }
  constexpr int rings_bytes() const { return all_stages() * stage_bytes(); }
};

struct FineMmaConfig : FineConfig {
  int row_warps;    // that share a slab's strips
  int token_warps;  // that share the tokens

  constexpr int team_warps() const { return slabs * row_warps * token_warps; }  // of a slice
  constexpr int threads() const { return slices * team_warps() * kWarpSize; }
  constexpr int warp_strips() const { return kTileStrips / row_warps; }
  constexpr int warp_tokens() const { return tokens / token_warps; }
  constexpr int shared_bytes() const { return const_max(rings_bytes(), staging().bytes()); }
};

struct FineWgmmaConfig : FineConfig {
  // CTAs go from job to job, and store by TMA. Otherwise each has one, which ends in a reduction.
  bool persistent;
  int w_sharers;  // persistent CTAs that take the same tiles for different tokens
  bool ahead;     // a warpgroup loads its next tile while it multiplies

  static constexpr int kJobTiles = 8;  // of tokens, for which all work items run before any more

  constexpr int sharers() const { return x_sharers * w_sharers; }
  constexpr int warpgroups() const { return slabs * slices; }
  // Of a slice. One warp would take longer to start a step's loads than the products take.
  constexpr int producers() const { return const_min(stages, const_max(1, 4 / slices)); }
  constexpr bool borrows_registers() const { return persistent && slabs * tokens >= 512; }
  constexpr int producer_registers() const { return slabs == 2 ? 56 : 32; }
  constexpr int borrowed_registers() const { return slabs == 2 ? 224 : 112; }
  constexpr int threads() const {
    return 128 * warpgroups() + (borrows_registers() ? 128 : slices * producers() * kWarpSize);
  }
  constexpr int box_tokens() const { return const_min(tokens, 64); }  // of Y
  constexpr int box_bytes() const { return box_tokens() * kPanelRowBytes; }

  // After the rings come a box of Y for each slab, the full and the empty barriers, and a word for
  // each stage that says which tiles it has.
  constexpr int boxes_offset() const { return (rings_bytes() + 1023) / 1024 * 1024; }
  constexpr int barriers_offset() const {
    return persistent ? boxes_offset() + slabs * box_bytes()
                      : const_max(rings_bytes(), staging().bytes());
  }
  constexpr int presence_offset() const { return barriers_offset() + 16 * all_stages(); }
  constexpr int shared_bytes() const { return presence_offset() + 4 * all_stages(); }
};

}  // namespace kernels
