// The portable tensor-core kernel for the weight gradient, for sm_80 and later.
//
// It runs the jobs of outer.cuh through a cp.async pipeline. Each warp holds a few pairs of tiles,
// and reads their panels transposed with ldmatrix.
#pragma once

#include "templates/common/tile_copy.cuh"
#include "templates/ptx/mma.cuh"
#include "templates/wgrad/outer_jobs.cuh"

namespace kernels {

template <OuterConfig C>
class OuterMmaWarp {
 public:
  INLINE OuterMmaWarp(const GradientOperands& operands, const OuterTask<C>& task)
      : operands_(operands), task_(task), panel_(task.panel(lane_id())) {
    UNROLL
    for (int i = 0; i < C.pairs; ++i) {
      const TilePair pair = task.pair(warp(), i);
      words_[i] = pair.word;
      count_ += pair.tiles != 0 ? 1 : 0;
      UNROLL
      for (int j = 0; j < 16 * kSixteens * kSixteens; ++j)
        acc_[i][j / (8 * kSixteens)][j / 4 % (2 * kSixteens)][j % 4] = task.empty_sum;
    }
  }

  INLINE void run() {
    __syncthreads();  // the last task's stages may still be in use
#pragma unroll 1
    for (int step = 0; step < C.stages - 1; ++step) load_stage(step);
#pragma unroll 1
    for (int step = 0; step < task_.steps; ++step) {
      wait_for_copies<C.stages - 2>();
      __syncthreads();
      load_stage(step + C.stages - 1);
      UNROLL
      for (int i = 0; i < C.pairs; ++i) {
        if (i < count_) multiply(acc_[i], {words_[i]}, step % C.stages * C.stage_bytes());
      }
    }
    write();
  }

 private:
  static constexpr int kRowBytes = 2 * C.side;
  static constexpr int kSixteens = C.side / 16;
  using Accumulators = float[2 * kSixteens][2 * kSixteens][4];  // the spokes' lines, by the hub's

  static INLINE int warp() { return threadIdx.x / kWarpSize; }

  INLINE void load_stage(int step) const {
    const i64 token = task_.first_token + i64{step} * C.tokens;
    const int tokens = static_cast<int>(min(task_.token_limit - token, i64{C.tokens}));
#pragma unroll 1
    for (int position = warp(); position < C.panels && step < task_.steps;
         position += C.consumers) {
      const Panel panel{from_lane(panel_.word, position)};
      if (panel.word == Panel::kNone) break;
      const i64 stride = panel.of_x() ? operands_.x_stride : operands_.dy_stride;
      const i64 col = panel.index() * C.side;
      const u16* const from = static_cast<const u16*>(panel.of_x() ? operands_.x : operands_.dy);
      if constexpr (C.gradient.window.exists()) {
        if (panel.of_x()) {
          gather_tile<C.gradient.window, C.tokens, C.side, C.vector, kWarpSize>(
              lane_id(), step % C.stages * C.stage_bytes() + position * C.panel_bytes(), from,
              stride, operands_.images, token, tokens, col);
          continue;
        }
      }
      copy_tile<C.tokens, C.side, C.vector, kWarpSize>(
          lane_id(), step % C.stages * C.stage_bytes() + position * C.panel_bytes(),
          from + token * stride + col, stride, tokens,
          static_cast<int>((panel.of_x() ? operands_.cols : operands_.rows) - col));
    }
    commit_copies();
  }

  static INLINE void multiply(Accumulators& acc, const TilePair& pair, u32 offset) {
    const int lane = lane_id();
    const u32 own_a = (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16;
    const u32 own_b = lane % 16 * kRowBytes + lane / 16 * 16;
    UNROLL
    for (int k = 0; k < C.tokens; k += 16) {
      const auto address = [&](u32 panel, u32 own, int sixteen) {
        return shared_address(shared_memory) + offset + panel * C.panel_bytes() + k * kRowBytes +
               swizzle<kRowBytes>(own + sixteen * 32);
      };
      u32 b[kSixteens][4];
      UNROLL
      for (int n = 0; n < kSixteens; ++n) load_matrices<true>(b[n], address(pair.hub(), own_b, n));
      UNROLL
      for (int m = 0; m < 2 * kSixteens; ++m) {
        u32 a[4];
        load_matrices<true>(a, address(pair.spoke(m / kSixteens), own_a, m % kSixteens));
        UNROLL
        for (int n = 0; n < 2 * kSixteens; ++n)
          mma_16x8<C.element>(acc[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }

  INLINE void write() const {
    UNROLL
    for (int i = 0; i < C.pairs; ++i) {
      const TilePair pair = task_.pair(warp(), i);
      UNROLL
      for (int m = 0; m < 2 * kSixteens; ++m) {
        if (m / kSixteens >= pair.tiles) break;
        write_fragments<C.gradient, 2 * kSixteens>(operands_, task_.split, acc_[i][m][0],
                                                   i64{pair.offsets[m / kSixteens]} * C.side,
                                                   m % kSixteens * 16, 0, !pair.hub_of_x());
      }
    }
  }

  const GradientOperands& operands_;
  const OuterTask<C> task_;
  const Panel panel_;  // lane i has the job's i-th
  int count_ = 0;
  u32 words_[C.pairs];
  Accumulators acc_[C.pairs];
};

template <OuterConfig C>
INLINE void outer_mma(const GradientOperands& operands, const OuterTables& tables) {
  for_each_task<C>(operands, tables,
                   [&](const OuterTask<C>& task) { OuterMmaWarp<C>(operands, task).run(); });
  if constexpr (C.gradient.splits == 1)
    clear_spare_slots<C.gradient>(operands, C.consumers * kWarpSize);
}

}  // namespace kernels
