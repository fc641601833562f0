// The small-batch kernel, for sm_80 and later: the weights go from memory straight into the
// operands of mma.sync, once, with as many loads under way as the registers hold.
//
// A dot product does not care in which order k comes, as long as X and W agree. So a lane takes any
// 16 neighbouring bytes of a row in one load, BSR values need no packing, and blocks as narrow
// as 8 are gathered for free.
#pragma once

#include "templates/ptx/global.cuh"
#include "templates/ptx/mma.cuh"
#include "templates/staged_sums.cuh"
#include "templates/stream_config.cuh"

namespace kernels {

// A lane's chunks of eight tokens each, and of eight rows each.
template <Element E, int TokenHalves, int RowTiles>
INLINE void multiply_chunks(float (&sums)[(TokenHalves + 1) / 2][RowTiles][4],
                            const uint4 (&x)[TokenHalves], const uint4 (&w)[RowTiles]) {
  UNROLL
  for (int m = 0; m < TokenHalves; m += 2) {
    const uint4 low = x[m];
    const uint4 high = TokenHalves > 1 ? x[(m + 1) % TokenHalves] : uint4{};
    UNROLL
    for (int n = 0; n < RowTiles; ++n) {
      mma_16x8<E>(sums[m / 2][n], {low.x, high.x, low.y, high.y}, w[n].x, w[n].y);
      mma_16x8<E>(sums[m / 2][n], {low.z, high.z, low.w, high.w}, w[n].z, w[n].w);
    }
  }
}

template <StreamConfig C>
INLINE void stream(const LinearOperands& operands, const PieceTables& tables) {
  using Value = Stored<C.element>;
  constexpr int kRowTiles = C.tile_rows / 8;
  constexpr int kTokenHalves = C.tokens / 8;
  constexpr int kChunkCols = C.tile_cols();
  constexpr u32 kPerBlock = C.block_cols / kChunkCols;
  const i64 token = token_tile() * C.tokens;
  const u32 head = load_head(tables);
  const Piece piece = begin_piece(tables);
  if (piece.count == 0 || token >= operands.batch)
    return store_empty_rows<C>(operands, token, piece);
  const u32 end = piece.first + piece.count;
  const int slice = threadIdx.x / kWarpSize;
  const int line = lane_id() / kSliceChunks;  // this lane's row of W, and its token, among eight

  const Value* const w = static_cast<const Value*>(operands.w) +
                         i64{piece.first_output % C.block_rows + line} * C.block_cols;
  const Value* const x = static_cast<const Value*>(operands.x) + (token + line) * operands.x_stride;
  const int tokens = tokens_from<C>(operands, token);

  float sums[(kTokenHalves + 1) / 2][kRowTiles][4] = {};
  constexpr int kTurnChunks = C.depth * kSliceChunks;
  u32 first = piece.first + slice * kTurnChunks;
  const auto chunk_at = [&](int i) { return first + i * kSliceChunks + lane_id() % kSliceChunks; };
  uint4 from_w[C.depth][kRowTiles];
  const auto load_w = [&] {
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      const u32 chunk = chunk_at(i);
      const Value* const from =
          w + i64{chunk / kPerBlock} * C.block_rows * C.block_cols + chunk % kPerBlock * kChunkCols;
      UNROLL
      for (int n = 0; n < kRowTiles; ++n) {
        from_w[i][n] = load_once(from + i64{n} * 8 * C.block_cols, chunk < end);
      }
    }
  };
  // This ends a turn instead of starting the next, or the assembler would move the loads of X,
  // which must wait for their columns, in front of the loads of W.
  u32 cols[C.depth];
  const auto start_loads = [&](bool is_first) {
    load_w();
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      const u32 block = chunk_at(i) / kPerBlock;
      const u32 in_piece = block - piece.first / kPerBlock;
      cols[i] = is_first ? from_lane(head, in_piece) : 0;
      if (chunk_at(i) < end && (!is_first || in_piece >= kHeadWords))
        cols[i] = __ldg(tables.list + block);
    }
  };

  start_loads(true);
  const StagedSums<C> staged(operands, token, piece);
  wait_for_previous_kernel();
#pragma unroll 1
  while (first < end) {
    uint4 from_x[C.depth][kTokenHalves];
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      const u32 chunk = chunk_at(i);
      const Value* const from = x + (cols[i] * C.block_cols + chunk % kPerBlock * kChunkCols);
      UNROLL
      for (int m = 0; m < kTokenHalves; ++m) {
        from_x[i][m] =
            load_cached(from + m * 8 * operands.x_stride, chunk < end && m * 8 + line < tokens);
      }
    }
    UNROLL
    for (int i = 0; i < C.depth; ++i) multiply_chunks<C.element>(sums, from_x[i], from_w[i]);
    first += C.slices * kTurnChunks;
    start_loads(false);
  }
  staged.put(sums, slice, 0, 0);
  staged.store();
}

}  // namespace kernels
