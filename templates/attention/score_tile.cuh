// A tile of dS in its slot. It goes there straight from the registers, and comes back by plain bulk
// copies in a form that wgmma reads as a transposed A.
//
// A slot has a part for each score_depth() keys, and a part a piece for each 32 queries, with a
// swizzled row of 64 bytes for each key. A thread's eight queries of such a row lie side by side,
// which only permutes the rows of dQ.
#pragma once

#include "templates/attention/rows.cuh"
#include "templates/common/weight_tile.cuh"
#include "templates/ptx/flags.cuh"

namespace kernels {

template <AttentionConfig C>
struct ScoreTile {
  static constexpr int kDepth = C.score_depth();
  static constexpr int kPieceBytes = kDepth * 64;
  static constexpr int kPartBytes = C.tile / 32 * kPieceBytes;

  // `place16` is that of the step's first piece in the workspace, over 16; or 0 for none.
  static INLINE void store(const AttentionOperands& operands, u32 place16, int strip,
                           const Fragments<C.step>& slopes) {
    const u32 key = u32(strip) * kStripRows;
    const u32 own = key / kDepth * kPartBytes + key % kDepth * 64 + swizzle<64>(lane_id() * 16);
    uint4* const to = static_cast<uint4*>(operands.workspace) + (place16 + own / 16);
    UNROLL
    for (int k = 0; k < C.step / 16; k += 2) {
      UNROLL
      for (int h = 0; h < 2; ++h) {
        store_streaming_if(to + (k / 2 * kPieceBytes + h * 8 * 64) / 16,
                           {slopes[k][h], slopes[k][2 + h], slopes[k + 1][h], slopes[k + 1][2 + h]},
                           place16 != 0);
      }
    }
  }

  // Starts a step of dQ. A warpgroup has 64 of the part's queries.
  static INLINE void multiply(HeadAccumulators<C>& acc, u32 part, int strip, u32 keys) {
    using Scores = WeightTile<TileShape{32, kDepth, true}>;
    using Keys = WeightTile<TileShape{C.width(), C.step, true}>;
    const u32 of_scores =
        with_halves(descriptor_address(part + strip / 4 * 2 * kPieceBytes), kPieceBytes / 16);
    const u32 of_keys = Keys::address16(keys, 0);
    pin_registers(acc);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < kDepth / 16; ++k) {
      wgmma<C.element, C.padded_size(0), true, true>(acc, Scores::descriptor(of_scores, k),
                                                     Keys::descriptor(of_keys, k));
    }
    wgmma_commit();
  }

  static INLINE void store_gradient(const HeadAccumulators<C>& acc,
                                    const AttentionOperands& operands, const Job<C>& job,
                                    int strip) {
    const Job<kOfQueries> own{job.sequence, job.head, job.start, -1};
    const bool is_invalid = job.sequence.is_invalid();
    UNROLL
    for (int h = 0; h < 2; ++h) {
      const OwnRow<kOfQueries> row(
          own, strip / 2 * 32 + lane_id() / 8 * 8 + strip % 2 * 4 + h * 2 + lane_id() / 4 % 2);
      store_row<kOfQueries>(row.output(operands.d_q), acc, h,
                            is_invalid ? not_a_number() : operands.scale(),
                            !row.counts() && !is_invalid);
    }
  }

 private:
  static constexpr AttentionConfig kOfQueries = C.with_role(Role::query_gradient);
};

}  // namespace kernels
