// Hopper's kernel for mid-size batches, where there are too few rows to keep the SMs busy evenly
// and the time to the first product counts.
//
// A CTA takes a tile of tokens and a work item of one tile row of W. One warp loads by TMA, and the
// warpgroups multiply with wgmma. Several CTAs can share an SM, and a cluster can share a row.
#pragma once

#include "templates/common/pipeline.cuh"
#include "templates/common/weight_tile.cuh"
#include "templates/linear/reduction.cuh"
#include "templates/linear/strip_config.cuh"
#include "templates/ptx/global.cuh"
#include "templates/ptx/warp.cuh"

namespace kernels {

struct StripMaps {
  const TensorMap* w_boxes;
};

template <StripConfig C>
using StripPipeline = Pipeline<C.stages, C.barriers_offset()>;
template <StripConfig C>
using StripReduction = Reduction<C, kWarpgroupSize * C.warpgroups>;

// Lane i looks after the tiles i, i + 32 and so on, and knows their columns and slots a round
// ahead.
template <StripConfig C>
class StripProducer {
 public:
  INLINE StripProducer(const SplitKTables& tables, const WorkItem& item, u32 head, u32 slot_head)
      : tables_(tables),
        item_(item),
        ahead_(in_first_round(head)),
        slot_ahead_(C.has_slots ? in_first_round(slot_head) : 0) {}

  INLINE void run(const TensorMap* x, const TensorMap* w, int token, int tokens,
                  bool w_is_read_once) {
    StripPipeline<C> pipeline;
    for (u32 round = 0; round < item_.count; round += kWarpSize) {
      const u32 tile = item_.first + round + lane_id();
      const int inner = tile % kPerBlock * C.tile_cols;
      const int row = item_.first_output % C.block_rows;
      const u32 slot = C.has_slots ? slot_ahead_ : tile / kPerBlock;
      const int w_row = C.w_transposed ? slot * C.block_cols + inner : slot * C.block_rows + row;
      const int col = ahead_ * C.block_cols + inner;
      look_up(round + kWarpSize);
      const int tiles = min(item_.count - round, kWarpSize);
#pragma unroll 1
      for (int first = 0; first < tiles; first += C.depth, pipeline.advance()) {
        const u32 count = min(tiles - first, C.depth);
        pipeline.wait_empty();
        if (lane_id() == 0)
          pipeline.full_barrier().arrive_expecting(count *
                                                   (tokens * C.tile_cols * 2 + C.w_bytes()));
        __syncwarp();
        const u32 in_stage = lane_id() - first;
        if (in_stage >= count) continue;
        const u32 stage = shared_address(shared_memory) + pipeline.stage() * C.stage_bytes();
        WeightTile<C.tile()>::for_each_box(stage + C.depth * C.x_bytes() + in_stage * C.w_bytes(),
                                           C.w_transposed ? row : inner, [&](u32 to, int w_col) {
                                             load_box(to, w, w_col, w_row, pipeline.full_barrier(),
                                                      w_is_read_once);
                                           });
        wait_for_previous_kernel();
        load_box(stage + in_stage * C.x_bytes(), x, col, token, pipeline.full_barrier());
      }
    }
  }

 private:
  static constexpr u32 kPerBlock = C.block_cols / C.tile_cols;
  static_assert(kWarpSize % C.depth == 0, "a round must be whole stages");

  INLINE u32 in_first_round(u32 head) const {
    return from_lane(head, (item_.first % kPerBlock + lane_id()) / kPerBlock);
  }

  INLINE void look_up(u32 round) {
    const u32 index = round + lane_id();
    if (index >= item_.count) return;
    const u32 block = (item_.first + index) / kPerBlock;
    ahead_ = __ldg(tables_.list + block);
    if constexpr (C.has_slots) slot_ahead_ = __ldg(tables_.slots + block);
  }

  const SplitKTables& tables_;
  const WorkItem item_;
  u32 ahead_;
  u32 slot_ahead_;
};

template <StripConfig C>
class StripConsumer {
 public:
  INLINE explicit StripConsumer(int warp)
      : a_line_(warp / 4 % C.slab_parts() * C.slabs() * 64),
        b_line_(warp / 4 / C.slab_parts() * C.width()) {}

  INLINE void multiply(int tiles) {
    StripPipeline<C> pipeline;
    for_each_accumulator(pin_register);
    int previous = -1;
#pragma unroll 1
    for (; tiles > 0; tiles -= C.depth, pipeline.advance()) {
      u32 x = shared_address(shared_memory) + pipeline.stage() * C.stage_bytes();
      u32 w = x + C.depth * C.x_bytes();
      pipeline.wait_full();
#pragma unroll 1
      for (int left = min(tiles, C.depth); left > 0; --left, x += C.x_bytes(), w += C.w_bytes()) {
        wgmma_fence();
        multiply_tile(descriptor_address(x + (kTransposed ? b_line_ : a_line_) * kRowBytes),
                      Tile::address16(w, kTransposed ? a_line_ : b_line_));
        wgmma_commit();
      }
      wgmma_wait<1>();
      if (previous >= 0) pipeline.release(previous);
      previous = pipeline.stage();
    }
    wgmma_wait<0>();
    for_each_accumulator(pin_register);
  }

  INLINE void put_accumulators(const StripReduction<C>& staged) const {
    UNROLL
    for (int slab = 0; slab < C.slabs(); ++slab) {
      if (!kTransposed && a_line({slab, 0, 0}) >= C.tokens) return;
      UNROLL
      for (int n = 0; n < C.width() / 8; ++n) {
        staged.put(acc_[slab] + 4 * n, 0, first_token({slab, 0, n}), first_row({slab, 0, n}));
      }
    }
  }

  // Without shared memory or a barrier. Four squares of 8 x 8 accumulators make a store, of which
  // each lane gets a token's part of one square.
  INLINE void store_directly(const LinearOperands& operands, i64 token,
                             const WorkItem& item) const {
    static_assert(
        C.y_vector == 8 && !C.epilogue.residual && !C.sums_statistics && C.next_norm == Norm::none,
        "these accumulators must be staged");
    constexpr int kStores = C.slabs() * C.width() / 16;
    // No bias could be read ahead of a store that comes before it.
    u32 words[kStores][4];
    UNROLL
    for (int i = 0; i < 4 * kStores; ++i)
      words[i / 4][i % 4] = finished(operands, token, item, square_of(i / 4, i % 4));
    const int tokens = tokens_from<C>(operands, token);
    UNROLL
    for (int i = 0; i < kStores; ++i) {
      const Square own = square_of(i, lane_id() % 4);
      const int line = first_token(own) + lane_id() / 4;
      store_if(static_cast<u16*>(operands.y) + (token + line) * operands.y_stride +
                   first_output(operands, item, own),
               transpose_in_quad(words[i]), line < tokens && first_row(own) < item.outputs());
    }
  }

 private:
  static constexpr bool kTransposed = C.transposed != 0;
  static constexpr int kRowBytes = C.tile_cols * 2;
  using Tile = WeightTile<C.tile()>;

  // Of a warp's accumulators in a slab: one half of its 16 lines of A, by eight lines of B.
  struct Square {
    int slab;
    int half;
    int eight;
  };

  // Where it can, a store has 64 neighbouring bytes of each token, and else 32.
  static INLINE Square square_of(int store, int index) {
    const int slab = store / (C.width() / 16);
    const int own = store % (C.width() / 16);
    if (!kTransposed && C.width() >= 32) return {slab, own % 2, own / 2 * 4 + index};
    return {slab, index / 2, own * 2 + index % 2};
  }

  INLINE int a_line(Square square) const {
    return a_line_ + square.slab * 64 + threadIdx.x / kWarpSize % 4 * 16 + square.half * 8;
  }
  INLINE int b_line(Square square) const { return b_line_ + square.eight * 8; }
  INLINE int first_token(Square square) const {
    return kTransposed ? b_line(square) : a_line(square);
  }
  INLINE int first_row(Square square) const {
    return kTransposed ? a_line(square) : b_line(square);
  }

  // A square past the last row gets the work item's first, so that there is a bias to read.
  INLINE i64 first_output(const LinearOperands& operands, const WorkItem& item,
                          Square square) const {
    const int row = first_row(square) < item.outputs() ? first_row(square) : 0;
    return output_of<C.epilogue>(operands, item.first_output + row);
  }

  // Lane i gets pair i % 4 of the outputs of the square's token i / 4.
  INLINE u32 finished(const LinearOperands& operands, i64 token, const WorkItem& item,
                      Square square) const {
    float y[2];
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const int in_a = lane_id() / 4;
      const int in_b = lane_id() % 4 * 2 + i;
      y[i] = visit_output<C.element, C.epilogue>(
          load_scale<C.epilogue>(operands,
                                 token + first_token(square) + (kTransposed ? in_b : in_a)),
          [&](int) { return acc_[square.slab][4 * square.eight + 2 * square.half + i]; },
          [&](int line) {
            return static_cast<const u16*>(
                operands.bias)[line * operands.rows + first_output(operands, item, square) +
                               (kTransposed ? in_a : in_b)];
          });
    }
    const u32 pair = Number<C.element>::narrow_pair(y[0], y[1]);
    return kTransposed ? transpose_8x8(pair) : pair;
  }

  template <class Action>
  INLINE void for_each_accumulator(Action action) {
    UNROLL
    for (int i = 0; i < C.slabs() * C.width() / 2; ++i) {
      action(acc_[i / (C.width() / 2)][i % (C.width() / 2)]);
    }
  }

  INLINE void multiply_tile(u32 x16, u32 w16) {
    UNROLL
    for (int k = 0; k < C.tile_cols / 16; ++k) {
      UNROLL
      for (int slab = 0; slab < C.slabs(); ++slab) {
        const u32 slab16 = slab * 64 * kRowBytes / 16;
        if constexpr (kTransposed) {
          wgmma<C.element, C.width(), C.w_transposed>(acc_[slab], Tile::descriptor(w16 + slab16, k),
                                                      tile_descriptor<kRowBytes>(x16 + 2 * k));
        } else {
          wgmma<C.element, C.width(), false, C.w_transposed>(
              acc_[slab], tile_descriptor<kRowBytes>(x16 + slab16 + 2 * k),
              Tile::descriptor(w16, k));
        }
      }
    }
  }

  const int a_line_;
  const int b_line_;
  float acc_[C.slabs()][C.width() / 2] = {};
};

template <StripConfig C>
INLINE void strip(const LinearOperands& operands, const SplitKTables& tables,
                  const TokenMaps& x_maps, const StripMaps& maps) {
  constexpr int kConsumers = 4 * C.warpgroups;
  const auto [token, index] = find_task<C>(operands);
  const int warp = from_lane(threadIdx.x / kWarpSize, 0);
  const u32 head = load_head(tables, index);
  const u32 slot_head = load_slot_head<C>(tables, index);
  const WorkItem item = C.delays_next ? load_item(tables, index) : begin_item(tables, index);
  const int tokens = tokens_from<C>(operands, token);
  const TensorMap* const x = x_maps.for_rows<C.tokens>(tokens);
  if (warp == kConsumers && tokens > 0) {
    prefetch_map(maps.w_boxes);
    prefetch_map(x);
  }
  StripPipeline<C>::template init<kConsumers>(warp, 1);
  if ((item.count == 0 && !C.rope.exists()) || token >= operands.batch)
    return store_empty_rows<C>(operands, token, item);
  if (warp == kConsumers) {
    return StripProducer<C>(tables, item, head, slot_head)
        .run(x, maps.w_boxes, static_cast<int>(token), tokens, reads_weights_once<C>(operands));
  }

  const auto scale = StripReduction<C>::begin_norms(operands, token, item);
  StripConsumer<C> consumer(warp);
  consumer.multiply(from_lane(item.count, 0));
  if constexpr (C.delays_next) let_next_kernel_start();
  wait_for_previous_kernel();
  if constexpr (C.direct) return consumer.store_directly(operands, token, item);
  wait_at_named_barrier(1,
                        kConsumers * kWarpSize);  // the accumulators take the place of the stages
  const StripReduction<C> staged(operands, token, item);
  consumer.put_accumulators(staged);
  staged.put(scale);
  staged.store();
}

}  // namespace kernels
