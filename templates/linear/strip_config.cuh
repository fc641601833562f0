// The strip kernel's config. Its work items count tiles, along the BSR values of a row of W.
#pragma once

#include "templates/linear/split_k_config.cuh"

namespace kernels {

struct StripConfig : SplitKConfig {
  int tile_cols;
  int warpgroups;
  int transposed;  // W is wgmma's A operand, and the tokens are the instruction's width
  int depth;       // tiles in a stage
  int stages;
  bool direct;       // the accumulators go from the registers to Y, and are not staged
  bool delays_next;  // a chained kernel behind this one may begin only after the last product

  constexpr int threads() const { return 128 * warpgroups + kWarpSize; }
  // The warpgroups split the A operand's slabs of 64 lines, and where those are too few, B's lines.
  constexpr int all_slabs() const {
    return (transposed != 0 ? tile_rows : const_max(64, tokens)) / 64;
  }
  constexpr int slab_parts() const { return const_min(warpgroups, all_slabs()); }
  constexpr int slabs() const { return all_slabs() / slab_parts(); }
  constexpr int width() const {
    return (transposed != 0 ? tokens : tile_rows) * slab_parts() / warpgroups;
  }
  constexpr TileShape tile() const { return {tile_rows, tile_cols, w_transposed}; }
  constexpr int x_bytes() const { return tokens * tile_cols * 2; }
  constexpr int w_bytes() const { return tile_rows * tile_cols * 2; }
  constexpr int stage_bytes() const { return depth * (x_bytes() + w_bytes()); }
  constexpr Staging staging() const {
    return {tile_rows, tokens, 1, cluster, transposed != 0, rope.exists(), sums_statistics};
  }
  // A slab of X is 64 lines even where there are fewer tokens. The others are whatever lies behind.
  constexpr int overhang() const {
    return transposed != 0 ? 0 : const_max(0, 64 - tokens) * tile_cols * 2;
  }
  constexpr int barriers_offset() const {
    return const_max(stages * stage_bytes() + overhang(), direct ? 0 : staging().bytes());
  }
  constexpr int shared_bytes() const { return barriers_offset() + 16 * stages; }
};

}  // namespace kernels
