// The grouped kernel's config.
#pragma once

#include "templates/common/config.cuh"

namespace kernels {

constexpr int kMaxGroupedStages = 12;

struct GroupedConfig : LinearConfig {
  int part_block_rows;  // of one matrix
  int tile_rows;        // of a job
  int tile_cols;
  int tokens;  // the most of a job
  int warpgroups;
  int stages;
  bool joint;    // G and U have equal masks, so one load of X serves both
  bool dynamic;  // jobs come from a counter, and are not dealt in turn
  int halved;    // so many of the last jobs are cut in two, so that the SMs end together

  constexpr int threads() const { return 128 * (warpgroups + 1); }
  constexpr int slabs() const { return tile_rows / warpgroups / 64; }
  constexpr int passes() const { return joint ? 1 : epilogue.sides(); }
  constexpr int tiles_per_stage() const { return epilogue.sides() / passes(); }
  constexpr int row_tiles() const { return part_block_rows * (block_rows / tile_rows); }
  // A job has a multiple of so many tokens.
  constexpr int token_unit() const { return const_min(tokens, 32); }
  constexpr TileShape tile() const { return {tile_rows, tile_cols, w_transposed}; }
  constexpr int x_bytes() const { return (tokens * tile_cols * 2 + 1023) / 1024 * 1024; }
  constexpr int w_bytes() const { return tile_rows * tile_cols * 2; }
  constexpr int stage_bytes() const { return x_bytes() + tiles_per_stage() * w_bytes(); }
  constexpr int records_offset() const { return stages * stage_bytes(); }
  constexpr int barriers_offset() const { return records_offset() + 64; }
  constexpr int shared_bytes() const { return barriers_offset() + 16 * (stages + 2); }
};

}  // namespace kernels
