// The portable tensor-core kernel, for sm_80 and later.
//
// A CTA takes a tile of tokens and one tile row of W, and streams that row's stored tiles, each
// with its columns of X, through a cp.async pipeline. Warps that split k add up in a fixed order.
#pragma once

#include "templates/mma_config.cuh"
#include "templates/ptx/mma.cuh"
#include "templates/staged_sums.cuh"

namespace kernels {

struct MmaTables {
  const u32* tile_rows;
  const u32* tiles;
};

template <MmaConfig C>
class MmaCta {
 public:
  INLINE MmaCta(const LinearOperands& operands, const MmaTables& tables, i64 token)
      : operands_(operands),
        row_(reinterpret_cast<const MmaRow*>(tables.tile_rows)[blockIdx.x]),
        tiles_(reinterpret_cast<const MmaTile*>(tables.tiles) + row_.first_tile),
        token_(token) {}

  INLINE void run() {
    const int steps = (row_.tiles + C.depth - 1) / C.depth;
    look_up(0);
#pragma unroll 1
    for (int step = 0; step < C.stages - 1; ++step) load_stage(step);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      wait_for_copies<C.stages - 2>();
      __syncthreads();
      load_stage(step + C.stages - 1);
      UNROLL
      for (int turn = 0; turn < C.depth / C.slices; ++turn) {
        const int index = turn * C.slices + slice();
        if (step * C.depth + index < row_.tiles) multiply(pair_offset(step, index));
      }
    }
    __syncthreads();
    StagedSums<C>::put(sums_, slice(), warp_token(), warp_row());
    StagedSums<C>::store(operands_, token_, row_.first_output);
  }

 private:
  static constexpr int kRowBytes = C.tile_cols * 2;

  static INLINE int warp() { return threadIdx.x / kWarpSize; }
  static INLINE int slice() { return warp() / (C.token_warps * C.row_warps); }
  static INLINE int warp_token() { return warp() % C.token_warps * C.warp_tokens(); }
  static INLINE int warp_row() { return warp() / C.token_warps % C.row_warps * C.warp_rows(); }
  static INLINE u32 pair_offset(int step, int index) {
    return (step % C.stages * C.depth + index) * C.pair_bytes();
  }

  // Table entries are fetched a step before their copies start.
  INLINE void look_up(int step) {
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      if (step * C.depth + i < row_.tiles) ahead_[i] = tiles_[step * C.depth + i];
    }
  }

  INLINE void load_stage(int step) {
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      if (step * C.depth + i >= row_.tiles) break;
      const MmaTile tile = ahead_[i];
      const u16* const x = static_cast<const u16*>(operands_.x) + token_ * operands_.x_stride;
      const u16* const w = static_cast<const u16*>(operands_.w) + i64{tile.offset} * kMmaOffsetUnit;
      const int tokens = static_cast<int>(min(operands_.batch - token_, i64{C.tokens}));
      load_tile<C.tokens, C.x_vector>(pair_offset(step, i), x + tile.col, operands_.x_stride,
                                      tokens, static_cast<int>(operands_.cols - tile.col));
      load_tile<C.tile_rows, 8>(pair_offset(step, i) + C.x_bytes(), w, C.block_cols, C.tile_rows,
                                C.tile_cols);
    }
    commit_copies();
    look_up(step + 1);
  }

  // What lies past `rows` or `cols` becomes zero.
  template <int Rows, int Size>
  static INLINE void load_tile(u32 offset, const u16* from, i64 stride, int rows, int cols) {
    constexpr int kPerRow = C.tile_cols / Size;
    constexpr int kRowsAtOnce = least(Rows, most(1, C.threads() / kPerRow));
    static_assert(C.threads() >= kPerRow, "a row of a tile needs more threads");
    if (threadIdx.x >= kRowsAtOnce * kPerRow) return;
    const int col = threadIdx.x % kPerRow * Size;
    int row = threadIdx.x / kPerRow;
    from += row * stride + col;
#pragma unroll 8
    for (int i = 0; i < Rows / kRowsAtOnce; ++i, row += kRowsAtOnce, from += kRowsAtOnce * stride) {
      const bool present = row < rows && col < cols;
      const u32 to = offset + swizzle<kRowBytes>(row * kRowBytes + col * 2);
      if constexpr (Size == 1) {
        *reinterpret_cast<u16*>(shared_memory + to) = present ? __ldg(from) : 0;
      } else {
        copy_async<Size * 2>(shared_address(shared_memory) + to, from, present);
      }
    }
  }

  INLINE void multiply(u32 offset) {
    const int lane = lane_id();
    const u32 x = shared_address(shared_memory) + offset + warp_token() * kRowBytes;
    const u32 w = shared_address(shared_memory) + offset + C.x_bytes() + warp_row() * kRowBytes;
    const u32 own_x = lane % 16 * kRowBytes + lane / 16 * 16;
    const u32 own_w = (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16;
    UNROLL
    for (int k = 0; k < C.tile_cols / 16; ++k) {
      u32 a[C.warp_tokens() / 16][4];
      UNROLL
      for (int m = 0; m < C.warp_tokens() / 16; ++m) {
        load_matrices(a[m], x + m * 16 * kRowBytes + swizzle<kRowBytes>(own_x + k * 32));
      }
      UNROLL
      for (int n = 0; n < C.warp_rows() / 16; ++n) {
        u32 b[4];
        load_matrices(b, w + n * 16 * kRowBytes + swizzle<kRowBytes>(own_w + k * 32));
        UNROLL
        for (int m = 0; m < C.warp_tokens() / 16; ++m) {
          mma_16x8x16<C.element>(sums_[m][2 * n], a[m], b[0], b[1]);
          mma_16x8x16<C.element>(sums_[m][2 * n + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  const LinearOperands& operands_;
  const MmaRow row_;
  const MmaTile* const tiles_;
  const i64 token_;
  MmaTile ahead_[C.depth];
  float sums_[C.warp_tokens() / 16][C.warp_rows() / 8][4] = {};
};

template <MmaConfig C>
INLINE void mma(const LinearOperands& operands, const MmaTables& tables) {
  const i64 token = token_tile() * C.tokens;
  if (token < operands.batch) MmaCta<C>(operands, tables, token).run();
}

}  // namespace kernels
