// The small-batch kernel, for sm_80 and later: the weights go from memory straight into the
// operands of mma.sync, once, with as many loads under way as the registers hold.
//
// A dot product does not care in which order k comes, as long as X and W agree. So a lane takes any
// eight neighbouring columns of a row in one load, BSR values need no packing, and blocks as narrow
// as 8 are gathered for free.
#pragma once

#include "templates/ptx/global.cuh"
#include "templates/ptx/mma.cuh"
#include "templates/staged_sums.cuh"
#include "templates/stream_config.cuh"

namespace kernels {

struct StreamTables {
  const u32* block_rows;
  const u32* columns;
};

template <StreamConfig C>
INLINE void stream(const LinearOperands& operands, const StreamTables& tables) {
  constexpr int kRowTiles = C.tile_rows / 8;
  constexpr int kTokenHalves = C.tokens / 8;
  constexpr u32 kPerBlock = C.block_cols / kChunkCols;
  const i64 token = token_tile() * C.tokens;
  if (token >= operands.batch) return;
  const StreamRow row =
      reinterpret_cast<const StreamRow*>(tables.block_rows)[blockIdx.x / C.tiles_per_block()];
  const int row_in_block = blockIdx.x % C.tiles_per_block() * C.tile_rows;
  const int slice = threadIdx.x / kWarpSize;
  const int line = lane_id() / kSliceChunks;  // this lane's row of W, and its token, among eight

  const u32* const columns = tables.columns + row.first_block;
  const u16* const w = static_cast<const u16*>(operands.w) +
                       (i64{row.first_block} * C.block_rows + row_in_block + line) * C.block_cols;
  const u16* const x = static_cast<const u16*>(operands.x) + (token + line) * operands.x_stride;
  const int tokens = static_cast<int>(min(operands.batch - token, i64{C.tokens}));

  float sums[(kTokenHalves + 1) / 2][kRowTiles][4] = {};
  constexpr int kTurnChunks = C.depth * kSliceChunks;
  u32 first = slice * kTurnChunks;
  const auto chunk_at = [&](int i) { return first + i * kSliceChunks + lane_id() % kSliceChunks; };
  u32 cols[C.depth];
  uint4 from_w[C.depth][kRowTiles];
  // This ends a turn instead of starting the next, or the assembler would move the loads of X,
  // which must wait for their columns, in front of the loads of W.
  const auto start_loads = [&] {
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      const u32 chunk = chunk_at(i);
      const u16* const from =
          w + i64{chunk / kPerBlock} * C.block_rows * C.block_cols + chunk % kPerBlock * kChunkCols;
      cols[i] = chunk < row.chunks ? __ldg(columns + chunk / kPerBlock) : 0;
      UNROLL
      for (int n = 0; n < kRowTiles; ++n) {
        from_w[i][n] = load_once(from + i64{n} * 8 * C.block_cols, chunk < row.chunks);
      }
    }
  };
  start_loads();
#pragma unroll 1
  while (first < row.chunks) {
    uint4 from_x[C.depth][kTokenHalves];
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      const u32 chunk = chunk_at(i);
      const u16* const from = x + (cols[i] * C.block_cols + chunk % kPerBlock * kChunkCols);
      UNROLL
      for (int m = 0; m < kTokenHalves; ++m) {
        from_x[i][m] = load_cached(from + m * 8 * operands.x_stride,
                                   chunk < row.chunks && m * 8 + line < tokens);
      }
    }
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      UNROLL
      for (int m = 0; m < kTokenHalves; m += 2) {
        const uint4 low = from_x[i][m];
        const uint4 high = kTokenHalves > 1 ? from_x[i][(m + 1) % kTokenHalves] : uint4{};
        UNROLL
        for (int n = 0; n < kRowTiles; ++n) {
          const uint4 b = from_w[i][n];
          mma_16x8x16<C.element>(sums[m / 2][n], {low.x, high.x, low.y, high.y}, b.x, b.y);
          mma_16x8x16<C.element>(sums[m / 2][n], {low.z, high.z, low.w, high.w}, b.z, b.w);
        }
      }
    }
    first += C.slices * kTurnChunks;
    start_loads();
  }
  StagedSums<C>::put(sums, slice, 0, 0);
  StagedSums<C>::store(operands, token, row.first_output + row_in_block);
}

}  // namespace kernels
