// The mma kernel's config and the format of its tables.
#pragma once

#include "templates/config.cuh"

namespace kernels {

struct MmaConfig {
  Element element;
  Epilogue epilogue;
  int tile_rows;
  int tile_cols;
  int block_cols;   // the row length of a stored block
  int tokens;       // of a CTA
  int token_warps;  // warps side by side along the tokens,
  int row_warps;    // along the tile's rows,
  int slices;       // and along k, where they take the tiles in turn
  int depth;        // tiles in a stage, a multiple of `slices`
  int stages;
  int x_vector;  // elements that X's alignment lets move at once
  int y_vector;  // the same for Y, the bias and the residual

  constexpr int threads() const { return kWarpSize * token_warps * row_warps * slices; }
  constexpr int warp_tokens() const { return tokens / token_warps; }
  constexpr int warp_rows() const { return tile_rows / row_warps; }
  constexpr int x_bytes() const { return tokens * tile_cols * 2; }
  constexpr int pair_bytes() const { return x_bytes() + tile_rows * tile_cols * 2; }
  constexpr int shared_bytes() const {
    return most(stages * depth * pair_bytes(), slices * tokens * staged_stride(tile_rows) * 4);
  }
};

// One entry of the table `tile_rows`, which lists them longest first.
struct alignas(16) MmaRow {
  u32 first_tile;
  u32 tiles;
  u32 first_output;
  u32 unused;
};

// One entry of the table `tiles`.
constexpr int kMmaOffsetUnit = 16;
struct alignas(8) MmaTile {
  u32 col;     // of X
  u32 offset;  // in the stored values, in units of kMmaOffsetUnit elements
};

}  // namespace kernels
