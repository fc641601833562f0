// The weight gradient for every block shape, type and alignment, on sm_75 and later.
//
// A thread keeps a patch of one block in registers. Its rows and columns are spread over the block,
// so that neighbouring threads read neighbouring elements, which they share through L1.
#pragma once

#include "templates/wgrad/gradient.cuh"

namespace kernels {

struct OuterFmaTables {
  const u32* blocks;
  const u32* block_experts;
};

template <OuterFmaConfig C>
INLINE void outer_fma(const GradientOperands& operands, const OuterFmaTables& tables) {
  constexpr Element kE = C.element;
  constexpr GradientShape kG = C.gradient;
  if constexpr (kG.splits == 1) clear_spare_slots<kG>(operands, C.kThreads);
  const i64 patch = i64{blockIdx.x} * C.kThreads + threadIdx.x;
  const i64 block = patch / C.patches();
  const bool stored = block < __ldg(operands.counts + kStoredBlocks);
  const u32 expert = kG.experts > 0 && stored ? tables.block_experts[block] : 0;
  const TokenShare share = share_of<kG, 1>(operands, expert, blockIdx.y);
  if (!stored) return;
  const auto row_at = [&](int i) {
    return static_cast<int>(patch % C.patches() / C.patches_across()) + i * C.patches_down();
  };
  const auto col_at = [&](int j) {
    return static_cast<int>(patch % C.patches_across()) + j * C.patches_across();
  };
  const i64 first_row = i64{tables.blocks[2 * block]} * kG.block_rows;
  i64 first_col = i64{tables.blocks[2 * block + 1]} * kG.block_cols;
  i64 x_cols = operands.cols;
  Tap tap{};
  if constexpr (kG.window.exists()) {
    tap = tap_of<kG.window>(first_col);
    first_col = tap.channel;
    x_cols = kG.window.channels;
  }

  // What lies past an edge reads the last element again, and its sum is dropped.
  int rows[C.patch_rows];
  int cols[C.patch_cols];
  UNROLL
  for (int i = 0; i < C.patch_rows; ++i) rows[i] = min(first_row + row_at(i), operands.rows - 1);
  UNROLL
  for (int j = 0; j < C.patch_cols; ++j) cols[j] = min(first_col + col_at(j), x_cols - 1);

  const Stored<kE>* x =
      static_cast<const Stored<kE>*>(operands.x) + share.first * operands.x_stride;
  const Stored<kE>* dy =
      static_cast<const Stored<kE>*>(operands.dy) + share.first * operands.dy_stride;
  Accumulator<kE> acc[C.patch_rows][C.patch_cols] = {};
  constexpr int kUnroll = C.patch_rows * C.patch_cols <= 16 ? 4 : 1;
#pragma unroll kUnroll
  for (i64 left = share.steps; left > 0; --left, x += operands.x_stride, dy += operands.dy_stride) {
    if constexpr (kG.window.exists()) {
      const Pixel corner = corner_of<kG.window>(operands.images, share.first + share.steps - left);
      const SourcePixel pixel = pixel_under<kG.window>(operands.images, corner, tap);
      if (!pixel.exists) continue;
      x = static_cast<const Stored<kE>*>(operands.x) + pixel.index * operands.x_stride;
    }
    Accumulator<kE> inputs[C.patch_cols];
    UNROLL
    for (int j = 0; j < C.patch_cols; ++j) inputs[j] = Number<kE>::widen(x[cols[j]]);
    UNROLL
    for (int i = 0; i < C.patch_rows; ++i) {
      const Accumulator<kE> gradient = Number<kE>::widen(dy[rows[i]]);
      UNROLL
      for (int j = 0; j < C.patch_cols; ++j) acc[i][j] += gradient * inputs[j];
    }
  }

  const i64 slot = __ldg(operands.slots + block);
  UNROLL
  for (int i = 0; i < C.patch_rows * C.patch_cols; ++i) {
    const int row = row_at(i / C.patch_cols);
    const int col = col_at(i % C.patch_cols);
    if (row >= kG.block_rows || col >= kG.block_cols) continue;
    const bool inside = first_row + row < operands.rows && first_col + col < x_cols;
    const bool has_sum = inside && (kG.experts == 0 || share.steps > 0);
    Accumulator<kE> one[1][1] = {
        {has_sum ? acc[i / C.patch_cols][i % C.patch_cols] : share.empty_sum}};
    write_share<kG>(operands, blockIdx.y, one, [&](int /*run*/) {
      return (slot * kG.block_rows + row) * kG.block_cols + col;
    });
  }
}

}  // namespace kernels
