// The mma kernel's config. Its work items count tiles, along the BSR values of a row of W.
#pragma once

#include "templates/linear/split_k_config.cuh"

namespace kernels {

struct MmaConfig : SplitKConfig {
  int tile_cols;
  int token_warps;  // warps side by side along the tokens,
  int row_warps;    // along the tile's rows,
  int slices;       // and along k, where they take the tiles in turn
  int depth;        // tiles in a stage, a multiple of `slices`
  int stages;

  constexpr int threads() const { return kWarpSize * token_warps * row_warps * slices; }
  constexpr int warp_tokens() const { return tokens / token_warps; }
  constexpr int warp_rows() const { return tile_rows / row_warps; }
  constexpr int row_bytes() const { return tile_cols * bytes_of(element); }
  constexpr int x_bytes() const { return tokens * row_bytes(); }
  constexpr int pair_bytes() const { return x_bytes() + tile_rows * row_bytes(); }
  constexpr Staging staging() const { return {tile_rows, tokens, slices, cluster}; }
  constexpr int shared_bytes() const {
    return const_max(stages * depth * pair_bytes(), staging().bytes());
  }
};

}  // namespace kernels
