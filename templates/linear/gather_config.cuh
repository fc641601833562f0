// The gather kernel's config and the format of its list. Its work items count steps, and their
// heads are their first steps.
#pragma once

#include "templates/linear/split_k_config.cuh"

namespace kernels {

constexpr int kGatherPanelCols = 64;
constexpr int kGatherProducers = 128;  // threads

// What one step holds of one block row: some blocks that are neighbours in the BSR values. A step
// has a run for each block row of the CTA, and its first runs also name its panels of X.
struct alignas(16) GatherRun {
  static constexpr u32 kNoPanel = ~0U;
  static constexpr u32 bit_at(u32 position) { return 0x80000000U >> position; }

  u32 bits;  // the blocks' positions among the block columns of the step's panels
  u32 first_block;
  u32 offset;  // of their copy in the stage, behind the panels
  u32 panel;
};

// Block sides are 8, 16 or 32. A CTA's warps take its block rows in turn.
struct GatherConfig : SplitKConfig {
  int warpgroups;  // that multiply
  int stages;

  constexpr int warps() const { return 4 * warpgroups; }
  constexpr int threads() const { return kWarpSize * warps() + kGatherProducers; }
  constexpr int runs() const { return tile_rows / block_rows; }
  constexpr int strips() const { return runs() / warps(); }
  constexpr int block_bytes() const { return block_rows * block_cols * 2; }
  constexpr int panel_bytes() const { return tokens * kGatherPanelCols * 2; }
  constexpr int blocks_per_panel() const { return kGatherPanelCols / block_cols; }
  constexpr int max_panels() const { return const_min(runs(), 32 / blocks_per_panel()); }

  // Behind the stages lie the bits and the offset of each of their runs, and then the barriers.
  constexpr int stage_bytes() const {
    return (kHopperSharedBytes / stages - 8 * runs() - 16) / 1024 * 1024;
  }
  constexpr int runs_offset() const { return stages * stage_bytes(); }
  constexpr int barriers_offset() const { return runs_offset() + stages * 8 * runs(); }
  constexpr Staging staging() const { return {tile_rows, tokens, 1, cluster}; }

  // The producers hand the registers that they do not need to the consumers.
  static constexpr int kProducerRegisters = 32;
  constexpr int consumer_registers() const {
    return warpgroups <= 2 ? 232 : warpgroups == 3 ? 160 : 112;
  }
};

}  // namespace kernels
