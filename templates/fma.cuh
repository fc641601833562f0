// The kernel that takes any problem: every block shape, type and alignment, on sm_75 and later.
//
// A warp takes a strip of a few rows. The strip's stored blocks, side by side, form one dense row
// that the lanes split, so a block's width does not matter. Operands are reused from registers and
// L1, and the lanes' sums are added in a fixed order.
#pragma once

#include "templates/fma_config.cuh"
#include "templates/linear.cuh"
#include "templates/ptx/grid.cuh"

namespace kernels {

struct FmaTables {
  const u32* row_start;
  const u32* columns;
  const u32* block_index;  // where values that hold W^T have each block
};

// Adds up `Count` values over `Lanes` neighbouring lanes. While the count is even, partners swap
// halves, which takes one shuffle for two values. Calls use(index, total) once for each value.
template <int Lanes, int Count, class T, class Use>
INLINE void sum_over_lanes(T* values, int first, bool owner, Use use) {
  if constexpr (Lanes == 1) {
    UNROLL
    for (int i = 0; i < Count; ++i) {
      if (owner) use(first + i, values[i]);
    }
  } else {
    const bool upper = (lane_id() & Lanes / 2) != 0;
    if constexpr (Count % 2 == 0) {
      UNROLL
      for (int i = 0; i < Count / 2; ++i) {
        const T low = values[i];
        const T high = values[i + Count / 2];
        values[i] =
            (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, Lanes / 2);
      }
      sum_over_lanes<Lanes / 2, Count / 2>(values, first + (upper ? Count / 2 : 0), owner, use);
    } else {
      UNROLL
      for (int i = 0; i < Count; ++i) values[i] += __shfl_xor_sync(kAllLanes, values[i], Lanes / 2);
      sum_over_lanes<Lanes / 2, Count>(values, first, owner && !upper, use);
    }
  }
}

template <FmaConfig C>
INLINE Vector<Stored<C.element>, C.vector> load_weights(const LinearOperands& operands,
                                                        const FmaTables& tables, u32 block, int row,
                                                        int col) {
  if constexpr (C.w_transposed) {
    const i64 first =
        (i64{__ldg(tables.block_index + block)} * C.block_cols + col) * C.block_rows + row;
    Vector<Stored<C.element>, C.vector> weights;
    UNROLL
    for (int i = 0; i < C.vector; ++i)
      weights.at[i] =
          static_cast<const Stored<C.element>*>(operands.w)[first + i64{i} * C.block_rows];
    return weights;
  } else {
    return load_vector<C.element, C.vector>(operands.w,
                                            (i64{block} * C.block_rows + row) * C.block_cols + col);
  }
}

template <FmaConfig C>
INLINE void fma(const LinearOperands& operands, const FmaTables& tables) {
  constexpr Element kE = C.element;
  constexpr int kRows = C.strip_rows;
  const u32 strip = blockIdx.x * C.warps + threadIdx.x / kWarpSize;
  const u32 block_row = strip / C.strips_per_block();
  const int row_in_block = strip % C.strips_per_block() * kRows;
  const i64 first_row = i64{block_row} * C.block_rows + row_in_block;
  if (first_row >= operands.rows || token_tile() * C.tokens() >= operands.batch) return;
  const int rows = C.block_rows % kRows == 0 ? kRows : min(kRows, C.block_rows - row_in_block);
  const i64 token = token_tile() * C.tokens() + lane_id() / C.lanes * C.thread_tokens;

  // Tokens and rows past the end read the last one again; their sums are dropped.
  i64 x_rows[C.thread_tokens];
  UNROLL
  for (int t = 0; t < C.thread_tokens; ++t) {
    x_rows[t] = min(token + t, operands.batch - 1) * operands.x_stride;
  }

  Sum<kE> sums[C.thread_tokens * kRows] = {};
  const u32 first_block = tables.row_start[block_row];
  const u32 length = (tables.row_start[block_row + 1] - first_block) * C.block_cols;
  let_next_kernel_start();
  wait_for_previous_kernel();
  constexpr int kUnroll = C.thread_tokens * kRows * C.vector <= 32 ? 4 : 1;
#pragma unroll kUnroll
  for (u32 k = lane_id() % C.lanes * C.vector; k < length; k += C.lanes * C.vector) {
    const u32 block = first_block + k / C.block_cols;
    const u32 col = tables.columns[block] * C.block_cols + k % C.block_cols;
    if (operands.cols % C.block_cols != 0 && col >= operands.cols) break;
    Vector<Stored<kE>, C.vector> w[kRows];
    UNROLL
    for (int r = 0; r < kRows; ++r)
      w[r] = load_weights<C>(operands, tables, block, row_in_block + min(r, rows - 1),
                             k % C.block_cols);
    UNROLL
    for (int t = 0; t < C.thread_tokens; ++t) {
      const auto x = load_vector<kE, C.vector>(operands.x, x_rows[t] + col);
      UNROLL
      for (int i = 0; i < C.vector * kRows; ++i) {
        sums[t * kRows + i % kRows] +=
            Number<kE>::widen(x.at[i / kRows]) * Number<kE>::widen(w[i % kRows].at[i / kRows]);
      }
    }
  }

  sum_over_lanes<C.lanes, C.thread_tokens * kRows>(sums, 0, true, [&](int index, Sum<kE> total) {
    if (index % kRows >= rows) return;
    store_outputs<kE, C.epilogue, 1>(operands, token + index / kRows, first_row + index % kRows,
                                     &total);
  });
}

}  // namespace kernels
