// The stream kernel's config. Its pieces count chunks, along the BSR values of a row of W.
#pragma once

#include "templates/piece_config.cuh"

namespace kernels {

constexpr int kChunkBytes = 16;  // that a lane loads at once
constexpr int kSliceChunks = 4;  // that a warp multiplies at once

struct StreamConfig {
  Element element;
  Epilogue epilogue;
  int block_rows;
  int block_cols;
  int tile_rows;  // of a CTA, within one block row
  int tokens;     // of a CTA
  int cluster;
  int y_vector;  // elements that the alignment of Y, the bias and the residual lets move at once
  int slices;    // warps, which split the stored columns
  int depth;     // loads that a lane has under way for each of its rows

  constexpr int threads() const { return kWarpSize * slices; }
  constexpr int tile_cols() const { return kChunkBytes / bytes_of(element); }
  constexpr Staging staging() const { return {tile_rows, tokens, slices, cluster}; }
  constexpr int shared_bytes() const { return staging().bytes(); }
};

}  // namespace kernels
