// The band kernel's config. Its table `records` has for each warp the first block of its strip's
// run, the spans in that run, and then where in a row of the CTA's X each of its own spans starts.
#pragma once

#include "templates/stream_config.cuh"

namespace kernels {

constexpr int kBandStripRows = 32;
constexpr int kBandStepCols = 32;
constexpr int kBandRecordHead = 2;  // words

struct BandConfig {
  Element element;
  Epilogue epilogue;
  int block_rows;
  int block_cols;
  int tile_rows;  // of a CTA
  int tokens;     // whose sums a CTA holds
  int cluster;    // CTAs that split the columns
  int y_vector;   // elements that the alignment of Y, the bias and the residual lets move at once
  int x_tokens;   // that a CTA takes, which may be fewer
  int x_cols;     // of a CTA, in whole blocks
  int slices;     // warps, which take a strip's spans in turn
  int span;       // steps that share a block and a scale
  int spans;      // of a warp's turn
  int turns;      // that a warp may need
  int copied;     // W comes by bulk copies into shared memory, and not into registers
  int prefetch;   // bytes of W that each warp asks L2 for before it knows its own
  WeightFormat format;

  constexpr int strips() const { return tile_rows / kBandStripRows; }
  constexpr int warps() const { return strips() * slices; }
  constexpr int threads() const { return kWarpSize * warps(); }
  constexpr int span_cols() const { return span * kBandStepCols; }
  constexpr int spans_per_block() const { return block_cols / span_cols(); }
  constexpr int record_words() const { return least(kWarpSize, kBandRecordHead + turns * spans); }
  // A warp multiplies like one of the stream kernel.
  constexpr StreamConfig warp() const {
    return {element, epilogue,     block_rows, block_cols, kBandStripRows, tokens, 1, y_vector,
            slices,  spans * span, span,       0,          format};
  }

  // Of one block, and of one block row's turn.
  constexpr int code_bytes() const { return block_rows * block_cols * format.code_bits() / 8; }
  constexpr int scales() const { return block_rows * (block_cols / format.group); }
  constexpr int turn_blocks() const { return spans * slices / spans_per_block(); }

  // Shared memory has the sums, X, the codes, scales and zero points of copied blocks, and
  // barriers: one for X, and one for each turn of each block row.
  constexpr Staging staging() const { return {tile_rows, tokens, slices, cluster, true}; }
  constexpr int x_offset() const { return (staging().bytes() + 127) / 128 * 128; }
  constexpr int x_stride() const { return x_cols * 2 | 64; }  // two tokens share the banks
  constexpr int codes_offset() const { return x_offset() + x_tokens * x_stride(); }
  constexpr int copies() const { return copied != 0 ? tile_rows / block_rows * turns : 0; }
  constexpr int room() const { return copies() * turn_blocks(); }
  constexpr int scales_offset() const { return codes_offset() + room() * code_bytes(); }
  constexpr int zero_points_offset() const { return scales_offset() + room() * scales() * 2; }
  constexpr int barriers_offset() const {
    return zero_points_offset() + (format.zero_points ? room() * scales() : 0);
  }
  constexpr int shared_bytes() const { return barriers_offset() + 8 * (1 + copies()); }
};

}  // namespace kernels
