// The stream kernel's config and the format of its tables.
#pragma once

#include "templates/config.cuh"

namespace kernels {

constexpr int kChunkCols = 8;    // that a lane loads at once
constexpr int kSliceChunks = 4;  // that a warp multiplies at once

struct StreamConfig {
  Element element;
  Epilogue epilogue;
  int block_rows;
  int block_cols;
  int tile_rows;  // of a CTA, within one block row
  int tokens;     // of a CTA
  int slices;     // warps, which split the stored columns
  int depth;      // loads that a lane has under way for each of its rows
  int y_vector;   // elements that the alignment of Y, the bias and the residual lets move at once

  constexpr int threads() const { return kWarpSize * slices; }
  constexpr int tiles_per_block() const { return block_rows / tile_rows; }
  constexpr int shared_bytes() const { return slices * tokens * staged_stride(tile_rows) * 4; }
};

// One entry of the table `block_rows`, which lists them longest first. The table `columns` is the
// mask's own.
struct alignas(16) StreamRow {
  u32 first_block;
  u32 chunks;  // of stored columns, as far as they lie within the matrix
  u32 first_output;
  u32 unused;
};

}  // namespace kernels
