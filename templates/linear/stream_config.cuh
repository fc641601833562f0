// The stream kernel's config. Its work items count chunks, or whole spans of them, along the BSR
// values of a row of W.
#pragma once

#include "templates/linear/split_k_config.cuh"

namespace kernels {

constexpr int kChunkBytes = 16;  // of X, that a lane loads at once
constexpr int kSliceChunks = 4;  // that a warp multiplies at once

struct StreamConfig : SplitKConfig {
  int slices;    // warps, which split the stored columns
  int depth;     // loads that a lane has under way for each of its rows
  int span = 1;  // of those, how many share a block and a scale
  // Integers take long to unpack, so the next iteration's loads may start first.
  bool ahead = false;

  constexpr int threads() const { return kWarpSize * slices; }
  constexpr bool is_quantized() const { return format.kind != Quantization::none; }
  constexpr bool is_fp8() const { return format.kind == Quantization::fp8; }
  constexpr int chunk_cols() const { return kChunkBytes / (is_fp8() ? 1 : bytes_of(element)); }
  constexpr int step_cols() const { return kSliceChunks * chunk_cols(); }
  // FP8's scales apply to sums over all lanes, so even a span of one step lies within a block.
  constexpr int tile_chunks() const { return span > 1 || is_fp8() ? span * kSliceChunks : 1; }
  constexpr int tile_cols() const { return tile_chunks() * chunk_cols(); }
  // Whether moderate scales allow unpack_shrunk().
  constexpr bool shrinks() const {
    return element == Element::bf16 && format.is_integer() && format.code_bits() == 4 &&
           !format.zero_points;
  }
  // W is then mma's A operand, so that eight tokens waste none of its products.
  constexpr bool transposed() const { return is_quantized() && tile_rows >= 16; }
  constexpr Staging staging() const {
    return {tile_rows, tokens, slices, cluster, transposed(), rope.exists(), sums_statistics};
  }
  constexpr int shared_bytes() const { return staging().bytes(); }
};

}  // namespace kernels
