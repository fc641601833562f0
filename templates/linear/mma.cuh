// The portable tensor-core kernel, for sm_80 and later.
//
// A CTA takes a tile of tokens and a work item from one tile row of W, and streams its stored
// tiles, each with its columns of X, through a cp.async pipeline. Warps that split k add up in a
// fixed order. In a gated layer, half of those slices take G's tiles, and half U's.
#pragma once

#include "templates/common/tile_copy.cuh"
#include "templates/linear/mma_config.cuh"
#include "templates/linear/reduction.cuh"
#include "templates/ptx/mma.cuh"

namespace kernels {

template <MmaConfig C>
class MmaCta {
 public:
  // Without a gate, the two work items are one.
  INLINE MmaCta(const LinearOperands& operands, const SplitKTables& tables, const WorkItem& item,
                const WorkItem& up, i64 token)
      : operands_(operands), tables_(tables), item_(item), up_(up), token_(token) {}

  INLINE void run() {
    const int steps = (max(item_.count, up_.count) + kSideDepth - 1) / kSideDepth;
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
      for (int iteration = 0; iteration < C.depth / C.slices; ++iteration) {
        const int index = iteration * C.slices + slice();
        if (in_item(step, index) < count(index)) multiply(pair_offset(step, index));
      }
    }
    __syncthreads();
    const Reduction<C> staged(operands_, token_, item_);
    staged.put(acc_, slice(), warp_token(), warp_row());
    staged.store();
  }

 private:
  using Value = Stored<C.element>;
  static constexpr int kValueBytes = sizeof(Value);
  static constexpr int kRowBytes = C.row_bytes();
  static constexpr u32 kPerBlock = C.block_cols / C.tile_cols;
  static constexpr TileShape kTile{C.tile_rows, C.tile_cols, C.w_transposed};
  static constexpr int kSideSlices = C.slices / C.epilogue.sides();
  static constexpr int kSideDepth = C.depth / C.epilogue.sides();
  static_assert(!C.w_transposed || (kValueBytes == 2 && C.tile_rows <= 64), "cannot transpose");

  static INLINE int warp() { return threadIdx.x / kWarpSize; }
  static INLINE int slice() { return warp() / (C.token_warps * C.row_warps); }
  static INLINE int warp_token() { return warp() % C.token_warps * C.warp_tokens(); }
  static INLINE int warp_row() { return warp() / C.token_warps % C.row_warps * C.warp_rows(); }
  static INLINE u32 pair_offset(int step, int index) {
    return (step % C.stages * C.depth + index) * C.pair_bytes();
  }

  // Whose tile a stage has at `index`, and which.
  static INLINE bool is_up(int index) {
    return C.epilogue.gated && index % C.slices >= kSideSlices;
  }
  INLINE u32 first(int index) const { return is_up(index) ? up_.first : item_.first; }
  INLINE u32 count(int index) const { return is_up(index) ? up_.count : item_.count; }
  static INLINE int in_item(int step, int index) {
    return step * kSideDepth +
           (C.epilogue.gated ? index / C.slices * kSideSlices + index % kSideSlices : index);
  }

  // Table entries are fetched a step before their copies start.
  INLINE void look_up(int step) {
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      if (in_item(step, i) >= count(i)) continue;
      const u32 block = (first(i) + in_item(step, i)) / kPerBlock;
      ahead_[i] = __ldg(tables_.list + block);
      if constexpr (C.has_slots) slots_ahead_[i] = __ldg(tables_.slots + block);
    }
  }

  INLINE void load_stage(int step) {
    UNROLL
    for (int i = 0; i < C.depth; ++i) {
      if (in_item(step, i) >= count(i)) {
        if (C.epilogue.gated) continue;
        break;
      }
      const u32 tile = first(i) + in_item(step, i);
      const u32 inner = tile % kPerBlock * C.tile_cols;
      const u32 col = ahead_[i] * C.block_cols + inner;
      if constexpr (C.window.exists()) {
        gather_tile<C.window, C.tokens, C.tile_cols, C.x_vector, C.threads()>(
            threadIdx.x, pair_offset(step, i), static_cast<const Value*>(operands_.x),
            operands_.x_stride, operands_.images, token_, tokens_from<C>(operands_, token_), col);
      } else {
        const Value* const x = static_cast<const Value*>(operands_.x) + token_ * operands_.x_stride;
        copy_tile<C.tokens, C.tile_cols, C.x_vector, C.threads()>(
            threadIdx.x, pair_offset(step, i), x + col, operands_.x_stride,
            tokens_from<C>(operands_, token_), static_cast<int>(operands_.cols - col));
      }
      const u32 row = item_.first_output % C.block_rows;
      const i64 slot = C.has_slots ? slots_ahead_[i] : tile / kPerBlock;
      const i64 start = C.w_transposed ? (slot * C.block_cols + inner) * C.block_rows + row
                                       : (slot * C.block_rows + row) * C.block_cols + inner;
      copy_tile<kTile.value_rows(), kTile.value_cols(), 16 / kValueBytes, C.threads()>(
          threadIdx.x, pair_offset(step, i) + C.x_bytes(),
          static_cast<const Value*>(operands_.w) + start,
          C.w_transposed ? C.block_rows : C.block_cols, kTile.value_rows(), kTile.value_cols());
    }
    commit_copies();
    look_up(step + 1);
  }

  // This warp's `n`-th 16 rows of the tile at `w`, over the `k`-th 32 bytes of its columns.
  static INLINE void load_w(u32 (&to)[4], u32 w, int n, int k) {
    const int lane = lane_id();
    if constexpr (C.w_transposed) {
      constexpr int kLine = C.tile_rows * 2;
      load_matrices<true>(
          to, w + k * 16 * kLine + swizzle<kLine>(lane % 16 * kLine + lane / 16 * 16 + n * 32));
    } else {
      const u32 own = (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16;
      load_matrices(to, w + (warp_row() + n * 16) * kRowBytes + swizzle<kRowBytes>(own + k * 32));
    }
  }

  INLINE void multiply(u32 offset) {
    const int lane = lane_id();
    const u32 x = shared_address(shared_memory) + offset + warp_token() * kRowBytes;
    const u32 w = shared_address(shared_memory) + offset + C.x_bytes();
    const u32 own_x = lane % 16 * kRowBytes + lane / 16 * 16;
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
        load_w(b, w, n, k);
        UNROLL
        for (int m = 0; m < C.warp_tokens() / 16; ++m) {
          mma_16x8<C.element>(acc_[m][2 * n], a[m], b[0], b[1]);
          mma_16x8<C.element>(acc_[m][2 * n + 1], a[m], b[2], b[3]);
        }
      }
    }
  }

  const LinearOperands& operands_;
  const SplitKTables& tables_;
  const WorkItem item_;
  const WorkItem up_;
  const i64 token_;
  u32 ahead_[C.depth];
  u32 slots_ahead_[C.depth];
  float acc_[C.warp_tokens() / 16][C.warp_rows() / 8][4] = {};
};

template <MmaConfig C>
INLINE void mma(LinearOperands operands, const SplitKTables& tables) {
  const auto [token, index] = find_routed_task<C>(operands);
  const WorkItem item = begin_item(tables, index);
  const WorkItem up = C.epilogue.gated ? begin_item(tables, index + 1) : item;
  if ((item.count | up.count) == 0 || token >= operands.batch)
    return store_empty_rows<C>(operands, token, item);
  MmaCta<C>(operands, tables, item, up, token).run();
}

}  // namespace kernels
