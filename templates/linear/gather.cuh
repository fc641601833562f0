// Hopper's kernel for small blocks, of 8, 16 or 32 a side.
//
// A CTA takes a tile of tokens and some hundred neighbouring rows of W. TMA brings wide panels of X
// into shared memory, with the blocks that lie in them. Each warp has block rows of its own, and
// gathers just their columns with ldmatrix. So no warp spends time on a block that is not its own,
// and what limits the kernel is the bandwidth of shared memory.
#pragma once

#include "templates/common/pipeline.cuh"
#include "templates/linear/gather_config.cuh"
#include "templates/linear/reduction.cuh"
#include "templates/ptx/mma.cuh"
#include "templates/ptx/wgmma.cuh"

namespace kernels {

template <GatherConfig C>
using GatherPipeline = Pipeline<C.stages, C.barriers_offset()>;
template <GatherConfig C>
using GatherReduction = Reduction<C, kWarpSize * C.warps()>;

// The bits and the offset of a run.
template <GatherConfig C>
INLINE uint2& staged_run(int stage, int run) {
  return reinterpret_cast<uint2*>(shared_memory + C.runs_offset())[stage * C.runs() + run];
}

// Each thread copies one run of every step. A warp starts its lanes' copies one by one, so
// neighbouring runs go to different warps.
template <GatherConfig C>
class GatherProducer {
 public:
  INLINE explicit GatherProducer(int warp)
      : run_(lane_id() * (kGatherProducers / kWarpSize) + warp) {}

  INLINE void look_up(const u32* steps, i64 step) {
    if (run_ < C.runs()) ahead_ = reinterpret_cast<const GatherRun*>(steps)[step * C.runs() + run_];
  }

  INLINE void run(const u32* list, const WorkItem& item, const void* w, const TensorMap* x,
                  int token, int tokens, bool w_is_read_once) {
    GatherPipeline<C> pipeline;
#pragma unroll 1
    for (u32 step = item.first, end = step + item.count; step < end; pipeline.advance()) {
      const GatherRun run = ahead_;
      if (++step < end) look_up(list, step);
      const u32 w_bytes = __popc(run.bits) * C.block_bytes();
      const bool has_panel = run.panel != GatherRun::kNoPanel;
      const u32 bytes =
          __reduce_add_sync(kAllLanes, w_bytes + (has_panel ? tokens * kGatherPanelCols * 2 : 0));
      const u32 stage = shared_address(shared_memory) + pipeline.stage() * C.stage_bytes();
      pipeline.wait_empty();
      if (run_ < C.runs()) staged_run<C>(pipeline.stage(), run_) = {run.bits, run.offset};
      __syncwarp();
      if (lane_id() == 0) pipeline.full_barrier().arrive_expecting(bytes);
      __syncwarp();
      if (has_panel) {
        load_box(stage + run_ * C.panel_bytes(), x, run.panel * kGatherPanelCols, token,
                 pipeline.full_barrier());
      }
      if (w_bytes > 0) {
        load_range(stage + run.offset,
                   static_cast<const char*>(w) + i64{run.first_block} * C.block_bytes(), w_bytes,
                   pipeline.full_barrier(), w_is_read_once);
      }
    }
  }

 private:
  const int run_;
  GatherRun ahead_{.panel = GatherRun::kNoPanel};
};

template <GatherConfig C>
class GatherConsumer {
 public:
  INLINE explicit GatherConsumer(int warp)
      : warp_(warp), own_x_(keep(own_x())), own_w_(keep(own_w())) {}

  INLINE void multiply(int steps) {
#pragma unroll 1
    for (GatherPipeline<C> pipeline; steps-- > 0; pipeline.advance()) {
      const u32 stage = shared_address(shared_memory) + pipeline.stage() * C.stage_bytes();
      pipeline.wait_full();
      uint2 next = staged_run<C>(pipeline.stage(), warp_);
      UNROLL
      for (int strip = 0; strip < C.strips(); ++strip) {
        u32 bits = next.x;
        u32 w = stage + next.y + own_w_;
        if (strip + 1 < C.strips()) {
          next = staged_run<C>(pipeline.stage(), (strip + 1) * C.warps() + warp_);
        }
#pragma unroll 1
        for (; bits != 0; w += C.block_bytes()) {
          const u32 position = __clz(bits);
          bits ^= GatherRun::bit_at(position);
          multiply_block(acc_[strip], stage, position, w);
        }
      }
      pipeline.release(pipeline.stage());
    }
  }

  INLINE void put_accumulators(const GatherReduction<C>& staged) const {
    UNROLL
    for (int strip = 0; strip < C.strips(); ++strip) {
      staged.put(acc_[strip], 0, 0, (strip * C.warps() + threadIdx.x / kWarpSize) * C.block_rows);
    }
  }

 private:
  static constexpr int kChunks = C.block_cols / 8;  // of 16 bytes, in a block's row
  static constexpr int kRowTiles = C.block_rows / 8;
  static constexpr int kXRowBytes = kGatherPanelCols * 2;
  // One ldmatrix takes two chunks of 16 tokens, or one of 32.
  static constexpr int kTokensAtOnce = kChunks > 1 ? 16 : 32;
  using Accumulators = float[C.tokens / 16][kRowTiles][4];

  // Hides where a value came from, or the assembler works it out again for every block row.
  static INLINE u32 keep(u32 value) { return from_lane(value, lane_id()); }

  static INLINE u32 own_x() {
    return swizzle<kXRowBytes>(lane_id() % kTokensAtOnce * kXRowBytes +
                               lane_id() / kTokensAtOnce * 16);
  }

  // A block lies as it does in the BSR values, where rows 128 bytes apart share their banks. So the
  // rows of each such line read their chunks in another order, which load_fragment() undoes.
  static INLINE u32 own_w() {
    const u32 row = lane_id() / 4 * C.block_cols * 2;
    return row + row / 128 * 16 + lane_id() % 4 * 4;
  }

  INLINE void load_fragment(u32 (&b)[kChunks], u32 w, int row_tile) const {
    UNROLL
    for (int i = 0; i < kChunks; ++i)
      b[i] = load_shared((w ^ i * 16) + row_tile * 8 * C.block_cols * 2);
    UNROLL
    for (int apart = 1; apart < kChunks; apart *= 2) {
      const bool swapped = (own_w_ & apart * 16) != 0;
      UNROLL
      for (int i = 0; i < kChunks; ++i) {
        if ((i & apart) != 0) continue;
        const u32 first = b[i];
        b[i] = swapped ? b[i + apart] : first;
        b[i + apart] = swapped ? first : b[i + apart];
      }
    }
  }

  INLINE void multiply_block(Accumulators& acc, u32 stage, u32 position, u32 w) const {
    const u32 x = stage + position / C.blocks_per_panel() * C.panel_bytes() +
                  (own_x_ ^ position % C.blocks_per_panel() * C.block_cols * 2);
    u32 b[kRowTiles][kChunks];
    UNROLL
    for (int n = 0; n < kRowTiles; ++n) load_fragment(b[n], w, n);
    UNROLL
    for (int k = 0; k < kChunks; k += 2) {
      UNROLL
      for (int m = 0; m < C.tokens / 16; m += kTokensAtOnce / 16) {
        u32 a[4];
        load_matrices(a, (x ^ k * 16) + m * 16 * kXRowBytes);
        UNROLL
        for (int n = 0; n < kRowTiles; ++n) {
          if constexpr (kChunks > 1) {
            mma_16x8<C.element>(acc[m][n], a, b[n][k], b[n][k + 1]);
          } else {
            mma_16x8<C.element>(acc[m][n], a[0], a[1], b[n][0]);
            mma_16x8<C.element>(acc[m + 1][n], a[2], a[3], b[n][0]);
          }
        }
      }
    }
  }

  const int warp_;
  const u32 own_x_;
  const u32 own_w_;
  Accumulators acc_[C.strips()] = {};
};

template <GatherConfig C>
INLINE void gather(const LinearOperands& operands, const SplitKTables& tables,
                   const TokenMaps& maps) {
  constexpr int kConsumerThreads = C.warps() * kWarpSize;
  const auto [token, index] = find_task<C>(operands);
  const int warp = from_lane(threadIdx.x / kWarpSize, 0);
  const WorkItem item = begin_item(tables, index);
  GatherProducer<C> producer(warp - C.warps());
  if (warp >= C.warps()) {
    if (token < operands.batch)
      prefetch_map(maps.for_rows<C.tokens>(tokens_from<C>(operands, token)));
    producer.look_up(tables.heads, index);
  }
  GatherPipeline<C>::template init<C.warps()>(warp, kGatherProducers / kWarpSize);
  if (item.count == 0 || token >= operands.batch) return store_empty_rows<C>(operands, token, item);
  wait_for_previous_kernel();

  if (warp >= C.warps()) {
    if constexpr (C.warpgroups > 1) give_up_registers<GatherConfig::kProducerRegisters>();
    const int tokens = tokens_from<C>(operands, token);
    producer.run(tables.list, item, operands.w, maps.for_rows<C.tokens>(tokens),
                 static_cast<int>(token), tokens, reads_weights_once<C>(operands));
  } else {
    if constexpr (C.warpgroups > 1) take_registers<C.consumer_registers()>();
    GatherConsumer<C> consumer(warp);
    consumer.multiply(item.count);
    wait_at_named_barrier(1, kConsumerThreads);  // the accumulators take the place of the stages
    const GatherReduction<C> staged(operands, token, item);
    consumer.put_accumulators(staged);
    staged.store();
  }
}

}  // namespace kernels
