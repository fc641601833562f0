// The portable tensor-core kernel, for sm_80 and later.
//
// A CTA takes a tile of tokens and a piece of a tile row of W, and streams its stored tiles, each
// with its columns of X, through a cp.async pipeline. Warps that split k add up in a fixed order.
#pragma once

#include "templates/mma_config.cuh"
#include "templates/ptx/mma.cuh"
#include "templates/staged_sums.cuh"

namespace kernels {

template <MmaConfig C>
class MmaCta {
 public:
  INLINE MmaCta(const LinearOperands& operands, const u32* columns, const Piece& piece, i64 token)
      : operands_(operands), columns_(columns), piece_(piece), token_(token) {}

  INLINE void run() {
    const int steps = (piece_.count + C.depth - 1) / C.depth;
    look_up(0);
    wait_for_previous_kernel();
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
        if (step * C.depth + index < piece_.count) multiply(pair_offset(step, index));
      }
    }
    __syncthreads();
    const StagedSums<C> staged(operands_, token_, piece_);
    staged.put(sums_, slice(), warp_token(), warp_row());
    staged.store();
  }

 private:
  using Value = Stored<C.element>;
  static constexpr int kValueBytes = sizeof(Value);
  static constexpr int kRowBytes = C.row_bytes();
  static constexpr u32 kPerBlock = C.block_cols / C.tile_cols;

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
      const u32 index = step * C.depth + i;
      if (index < piece_.count) ahead_[i] = __ldg(columns_ + (piece_.first + index) / kPerBlock);
    }
  }

  INLINE void load_stage(int step) {
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      if (step * C.depth + i >= piece_.count) break;
      const u32 tile = piece_.first + step * C.depth + i;
      const u32 inner = tile % kPerBlock * C.tile_cols;
      const u32 col = ahead_[i] * C.block_cols + inner;
      const i64 row = i64{tile / kPerBlock} * C.block_rows + piece_.first_output % C.block_rows;
      const Value* const x = static_cast<const Value*>(operands_.x) + token_ * operands_.x_stride;
      const Value* const w = static_cast<const Value*>(operands_.w) + row * C.block_cols + inner;
      load_tile<C.tokens, C.x_vector>(pair_offset(step, i), x + col, operands_.x_stride,
                                      tokens_from<C>(operands_, token_),
                                      static_cast<int>(operands_.cols - col));
      load_tile<C.tile_rows, 16 / kValueBytes>(pair_offset(step, i) + C.x_bytes(), w, C.block_cols,
                                               C.tile_rows, C.tile_cols);
    }
    commit_copies();
    look_up(step + 1);
  }

  // What lies past `rows` or `cols` becomes zero.
  template <int Rows, int Size>
  static INLINE void load_tile(u32 offset, const Value* from, i64 stride, int rows, int cols) {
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
      const u32 to = offset + swizzle<kRowBytes>(row * kRowBytes + col * kValueBytes);
      if constexpr (Size * kValueBytes == 2) {
        *reinterpret_cast<u16*>(shared_memory + to) = present ? *from : 0;
      } else {
        copy_async<Size * kValueBytes>(shared_address(shared_memory) + to, from, present);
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
    for (int k = 0; k < kRowBytes / 32; ++k) {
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
          mma_16x8<C.element>(sums_[m][2 * n], a[m], b[0], b[1]);
          mma_16x8<C.element>(sums_[m][2 * n + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  const LinearOperands& operands_;
  const u32* const columns_;
  const Piece piece_;
  const i64 token_;
  u32 ahead_[C.depth];
  float sums_[C.warp_tokens() / 16][C.warp_rows() / 8][4] = {};
};

template <MmaConfig C>
INLINE void mma(const LinearOperands& operands, const PieceTables& tables) {
  const i64 token = token_tile() * C.tokens;
  const Piece piece = begin_piece(tables);
  if (piece.count == 0 || token >= operands.batch)
    return store_empty_rows<C>(operands, token, piece);
  MmaCta<C>(operands, tables.list, piece, token).run();
}

}  // namespace kernels
