// The kernel that takes any problem: every block shape, type and alignment, on sm_75 and later.
//
// A warp takes a strip of a few rows. The strip's stored blocks, side by side, form one dense row
// that the lanes split, so a block's width does not matter. Operands are reused from registers and
// L1, and the lanes' accumulators are added in a fixed order.
#pragma once

#include "templates/linear/fma_config.cuh"
#include "templates/linear/quantized.cuh"

namespace kernels {

struct FmaTables {
  const u32* row_start;
  const u32* columns;
  i64 part_rows;     // of blocks, where W has several parts
  const u32* slots;  // where the values hold each block
};

// Adds up `Count` values over `Lanes` neighbouring lanes. While the count is even, partners swap
// halves, which takes one shuffle for two values. Calls use(index, place) once for each value,
// in a lane that has its total in values[place].
template <int Lanes, int Count, class T, class Use>
INLINE void sum_over_lanes(T* values, int first, bool owner, Use use) {
  if constexpr (Lanes == 1) {
    UNROLL
    for (int i = 0; i < Count; ++i) {
      if (owner) use(first + i, i);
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
class FmaLane {
 public:
  static constexpr int kRows = C.strip_rows;
  using Accumulators = Accumulator<C.element>[C.thread_tokens * kRows];

  // Tokens and rows past the end read the last one again; their accumulators are dropped.
  INLINE FmaLane(const LinearOperands& operands, const FmaTables& tables, i64 token,
                 int row_in_block, int rows)
      : operands_(operands), tables_(tables), row_in_block_(row_in_block), rows_(rows) {
    UNROLL
    for (int t = 0; t < C.thread_tokens; ++t) tokens_[t] = min(token + t, operands.batch - 1);
  }

  INLINE void add_blocks(Accumulators& acc, u32 first_block, u32 blocks) const {
    constexpr int kUnroll = C.thread_tokens * kRows * C.vector <= 32 ? 4 : 1;
    const u32 length = blocks * C.block_cols;
#pragma unroll kUnroll
    for (u32 k = lane_id() % C.lanes * C.vector; k < length; k += C.lanes * C.vector) {
      const u32 block = first_block + k / C.block_cols;
      const u32 col = tables_.columns[block] * C.block_cols + k % C.block_cols;
      const u32 slot = C.has_slots ? __ldg(tables_.slots + block) : block;
      if (operands_.cols % C.block_cols != 0 && col >= operands_.cols) break;
      Factors w[kRows];
      UNROLL
      for (int r = 0; r < kRows; ++r)
        w[r] = load_weights(slot, row_in_block_ + min(r, rows_ - 1), k % C.block_cols);
      UNROLL
      for (int t = 0; t < C.thread_tokens; ++t) {
        const Factors x = load_inputs(tokens_[t], col);
        const Accumulator<C.element> scale = scale_of(block, col, tokens_[t]);
        UNROLL
        for (int i = 0; i < C.vector * kRows; ++i) {
          acc[t * kRows + i % kRows] += Factor<C>::widen(x.at[i / kRows]) * scale *
                                        Factor<C>::widen(w[i % kRows].at[i / kRows]);
        }
      }
    }
  }

 private:
  using Value = typename Factor<C>::Stored;
  using Factors = Vector<Value, C.vector>;

  static INLINE Factors load(const void* base, i64 index) {
    return *reinterpret_cast<const Factors*>(static_cast<const Value*>(base) + index);
  }

  INLINE Factors load_inputs(i64 token, u32 col) const {
    if constexpr (C.window.exists()) {
      const Tap tap = tap_of<C.window>(col);
      const Images& images = operands_.images;
      const SourcePixel pixel =
          pixel_under<C.window>(images, corner_of<C.window>(images, token), tap);
      if (!pixel.exists || tap.channel >= C.window.channels) return {};
      return load(operands_.x, pixel.index * operands_.x_stride + tap.channel);
    } else {
      return load(operands_.x, token * operands_.x_stride + col);
    }
  }

  INLINE Factors load_weights(u32 slot, int row, int col) const {
    if constexpr (C.format.is_integer()) {
      return load_dequantized<C, C.vector>(operands_, slot, row, col);
    } else if constexpr (C.w_transposed) {
      const i64 first = (i64{slot} * C.block_cols + col) * C.block_rows + row;
      Factors weights;
      UNROLL
      for (int i = 0; i < C.vector; ++i)
        weights.at[i] = static_cast<const Value*>(operands_.w)[first + i64{i} * C.block_rows];
      return weights;
    } else {
      return load(operands_.w, (i64{slot} * C.block_rows + row) * C.block_cols + col);
    }
  }

  INLINE Accumulator<C.element> scale_of(u32 block, u32 col, i64 token) const {
    if constexpr (C.format.kind != Quantization::fp8) return 1;
    return block_scales(operands_)[block] * token_scales(operands_, col)[token];
  }

  const LinearOperands& operands_;
  const FmaTables& tables_;
  const int row_in_block_;
  const int rows_;
  i64 tokens_[C.thread_tokens];
};

template <FmaConfig C>
INLINE void fma(LinearOperands operands, const FmaTables& tables) {
  constexpr Element kE = C.element;
  constexpr int kRows = C.strip_rows;
  constexpr int kAccumulators = C.thread_tokens * kRows;
  constexpr int kSides = C.epilogue.sides();
  const TokenTile tile = find_tokens<C, C.tokens(), 1>(operands);
  const u32 strip = blockIdx.x * C.warps + threadIdx.x / kWarpSize;
  const u32 block_row = strip / C.strips_per_block();
  const int row_in_block = strip % C.strips_per_block() * kRows;
  const i64 first_row = i64{block_row} * C.block_rows + row_in_block;
  if (first_row >= operands.rows || tile.token >= operands.batch) return;
  const int rows = C.block_rows % kRows == 0 ? kRows : min(kRows, C.block_rows - row_in_block);
  const i64 token = tile.token + lane_id() / C.lanes * C.thread_tokens;
  const FmaLane<C> lane(operands, tables, token, row_in_block, rows);

  u32 first_blocks[kSides];
  u32 blocks[kSides];
  UNROLL
  for (int side = 0; side < kSides; ++side) {
    const u32 row = (tile.expert * kSides + side) * static_cast<u32>(tables.part_rows) + block_row;
    first_blocks[side] = tables.row_start[row];
    blocks[side] = tables.row_start[row + 1] - first_blocks[side];
  }
  let_next_kernel_start();
  wait_for_previous_kernel();
  Accumulator<kE> acc[kSides][kAccumulators] = {};
  UNROLL
  for (int side = 0; side < kSides; ++side)
    lane.add_blocks(acc[side], first_blocks[side], blocks[side]);

  if constexpr (C.epilogue.gated)
    sum_over_lanes<C.lanes, kAccumulators>(acc[1], 0, true, [](int, int) {});
  sum_over_lanes<C.lanes, kAccumulators>(acc[0], 0, true, [&](int index, int place) {
    if (index % kRows >= rows) return;
    store_outputs<kE, C.epilogue, 1>(operands, token + index / kRows, first_row + index % kRows,
                                     [&](int side, int) { return acc[side][place]; });
  });
}

}  // namespace kernels
