// Integer weights at small batches on sm_90 and later, with X in shared memory.
//
// A CTA takes a band of rows and a range of columns, and a cluster all columns. Its X depends on no
// table, is loaded once, and serves all its rows. Each warp takes every few spans of one strip.
#pragma once

#include "templates/band_config.cuh"
#include "templates/ptx/tma.cuh"
#include "templates/stream.cuh"

namespace kernels {

struct BandTables {
  const u32* records;
  i64 w_bytes;
};

template <BandConfig C>
INLINE Barrier& band_barrier(int index) {
  return reinterpret_cast<Barrier*>(shared_memory + C.barriers_offset())[index];
}

template <BandConfig C>
class BandWarp {
 public:
  static constexpr StreamConfig kWarp = C.warp();

  INLINE BandWarp(const LinearOperands& operands, u32 record, u32 strip, u32 slice, u32 row)
      : operands_(operands),
        record_(record),
        first_block_(from_lane(record, 0)),
        all_spans_(from_lane(record, 1)),
        count_((all_spans_ + C.slices - 1 - slice) / C.slices),
        first_copy_(strip / (C.block_rows / kBandStripRows) * C.turns),
        leads_(slice == 0 && row % C.block_rows == 0),
        weights_(kCopied ? copy_of(operands) : operands, row % C.block_rows + lane_id() / 4) {
    weights_.move_to((kCopied ? first_copy_ * C.turn_blocks() : first_block_) + slice / kPerBlock,
                     slice % kPerBlock * C.span * kSliceChunks + lane_id() % kSliceChunks);
  }

  INLINE void start_loads() {
    if constexpr (kCopied) {
      if (leads_) copy_turn(lane_id());
      __syncwarp();
    } else {
      load_turn(0);
    }
  }

  INLINE void run(StreamSums<kWarp>& sums) {
    u32 copy = first_copy_;
#pragma unroll 1
    for (u32 done = 0; done < count_;) {
      if constexpr (kCopied) band_barrier<C>(1 + copy++).wait(0);
      UNROLL
      for (int i = 0; i < C.spans; ++i) {
        if (i > 0 && done + i >= count_) break;
        if constexpr (kCopied) weights_.load(held_[i], later(i), true);
        multiply(sums, held_[i], from_lane(record_, kBandRecordHead + done + i));
      }
      done += C.spans;
      if (C.turns == 1 || done >= count_) break;
      weights_.move_to(C.turn_blocks(), 0);
      if constexpr (!kCopied) load_turn(done);
    }
  }

 private:
  static constexpr bool kCopied = C.copied != 0;
  static constexpr u32 kPerBlock = C.spans_per_block();
  using Weights = LaneCodes<kWarp, kCopied>;

  static INLINE LinearOperands copy_of(LinearOperands operands) {
    operands.w = shared_memory + C.codes_offset();
    operands.scales_offset = C.scales_offset() - C.codes_offset();
    operands.zero_points_offset = C.zero_points_offset() - C.codes_offset();
    return operands;
  }

  // The blocks from a turn's first span to its i-th.
  static INLINE int later(int i) { return i * (C.slices / kPerBlock); }

  // A warp's loads share one scoreboard, so refilling each span as it is used would stall the next.
  INLINE void load_turn(u32 done) {
    UNROLL
    for (int i = 0; i < C.spans; ++i) weights_.load(held_[i], later(i), done + i < count_);
  }

  // For all strips of the block row.
  INLINE void copy_turn(u32 turn) const {
    const u32 all_blocks = (all_spans_ + kPerBlock - 1) / kPerBlock;
    const u32 done = turn * C.turn_blocks();
    if (done >= all_blocks) return;
    const u32 blocks = min(all_blocks - done, u32{C.turn_blocks()});
    Barrier& landed = band_barrier<C>(1 + first_copy_ + turn);
    landed.arrive_expecting(blocks *
                            (C.code_bytes() + C.scales() * (C.format.zero_points ? 3 : 2)));
    const auto copy = [&](u32 to, i64 from, u32 bytes) {
      load_range(
          shared_address(shared_memory) + to + (first_copy_ + turn) * C.turn_blocks() * bytes,
          weights_at<u8>(operands_, from) + i64{first_block_ + done} * bytes, blocks * bytes,
          landed);
    };
    copy(C.codes_offset(), 0, C.code_bytes());
    copy(C.scales_offset(), operands_.scales_offset, C.scales() * 2);
    if constexpr (C.format.zero_points)
      copy(C.zero_points_offset(), operands_.zero_points_offset, C.scales());
  }

  // What lies in the rows past the batch reaches only sums that are never stored.
  static INLINE void multiply(StreamSums<kWarp>& sums, const typename Weights::Span& span,
                              u32 col) {
    const char* const from = shared_memory + C.x_offset() +
                             lane_id() / 4 % C.x_tokens * C.x_stride() + lane_id() % 4 * 16 +
                             col * 2;
    UNROLL
    for (int step = 0; step < C.span; ++step) {
      uint4 x[C.tokens / 8];
      uint4 w[kBandStripRows / 8];
      UNROLL
      for (int m = 0; m < C.tokens / 8; ++m)
        x[m] = *reinterpret_cast<const uint4*>(from + m * 8 * C.x_stride() + step * 64);
      UNROLL
      for (int n = 0; n < kBandStripRows / 8; ++n) w[n] = span.chunk(step, n);
      sums.add(x, w);
    }
  }

  const LinearOperands& operands_;
  const u32 record_;  // lane i has its i-th word
  const u32 first_block_;
  const u32 all_spans_;
  const u32 count_;  // of this warp's
  const u32 first_copy_;
  const bool leads_;
  Weights weights_;
  typename Weights::Span held_[C.spans];
};

// A whole warp calls this, and each lane copies one token.
template <BandConfig C>
INLINE void copy_band_x(const LinearOperands& operands, i64 token, u32 part) {
  const u32 bytes = 2 * min(operands.cols - part * C.x_cols, i64{C.x_cols});
  const u32 tokens = operands.batch - token;
  if (lane_id() == 0) band_barrier<C>(0).arrive_expecting(tokens * bytes);
  wait_for_previous_kernel();
  if (lane_id() < tokens) {
    load_range(shared_address(shared_memory) + C.x_offset() + lane_id() * C.x_stride(),
               static_cast<const u16*>(operands.x) + (token + lane_id()) * operands.x_stride +
                   part * C.x_cols,
               bytes, band_barrier<C>(0));
  }
  __syncwarp();
}

template <BandConfig C>
INLINE void band(LinearOperands operands, const BandTables& tables) {
  const i64 token = token_tile() * C.x_tokens;
  const u32 warp = from_lane(threadIdx.x / kWarpSize, 0);
  const i64 index = i64{blockIdx.x} * C.warps() + threadIdx.x / kWarpSize;
  const u32 record =
      __ldg(tables.records + index * C.record_words() + min(lane_id(), C.record_words() - 1));
  if (token >= operands.batch) return;
  operands.batch = min(operands.batch, token + C.x_tokens);
  if constexpr (C.prefetch > 0) {
    const i64 bytes = min(tables.w_bytes - index * C.prefetch, i64{C.prefetch});
    if (lane_id() == 0 && bytes > 0)
      prefetch_range(weights_at<u8>(operands, index * C.prefetch), static_cast<u32>(bytes));
  }
  let_next_kernel_start();
  if (threadIdx.x <= C.copies()) {
    band_barrier<C>(threadIdx.x).init(1);
    fence_barrier_init();
  }
  __syncthreads();
  const u32 part = blockIdx.x % C.cluster;
  if (warp == C.warps() - 1) copy_band_x<C>(operands, token, part);

  const u32 first_output = blockIdx.x / C.cluster * C.tile_rows;
  const u32 strip = warp % C.strips();
  const u32 slice = warp / C.strips();
  BandWarp<C> own(operands, record, strip, slice, first_output + strip * kBandStripRows);
  own.start_loads();
  const u32 outputs = min(operands.rows - first_output, i64{C.tile_rows});
  const StagedSums<C> staged(operands, token,
                             {0, 0, first_output, Piece::word_of(outputs, part, C.cluster)});
  wait_for_previous_kernel();
  band_barrier<C>(0).wait(0);
  StreamSums<BandWarp<C>::kWarp> sums;
  own.run(sums);
  sums.put(staged, slice, strip * kBandStripRows);
  staged.store();
}

}  // namespace kernels
