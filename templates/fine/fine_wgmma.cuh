// Hopper's kernel for 2:4 and for bitmaps.
//
// Only the A operand can be sparse, so it computes Y transposed: a warpgroup has a slab of W in its
// registers, and the tokens are the instruction's width. Producer warps bring tiles by bulk
// copies and panels of X by TMA. While a warpgroup loads or unpacks a tile, the tensor cores have
// the products of the others, or its own of the tile before.
#pragma once

#include "templates/fine/tiles.cuh"
#include "templates/ptx/multicast.cuh"
#include "templates/ptx/tma.cuh"
#include "templates/ptx/warp.cuh"

namespace kernels {

struct FineOutput {
  const TensorMap* y_boxes;
  i64 item_count;
};

// A warp's place in the ring of its slice.
template <FineWgmmaConfig C>
class FineRing {
 public:
  // Called by all threads.
  static INLINE void init() {
    if (threadIdx.x < 2 * C.all_stages()) {
      barrier(threadIdx.x).init(threadIdx.x < C.all_stages() ? 1 : 4 * C.slabs * C.sharers());
      fence_barrier_init();
    }
    if constexpr (C.sharers() > 1) return sync_cluster();
    __syncthreads();
  }

  INLINE explicit FineRing(int slice, int index = 0) : first_(slice * C.stages), index_(index) {}

  INLINE int stage() const { return first_ + index_; }
  INLINE Barrier& full_barrier() const { return barrier(stage()); }
  INLINE u32& presence() const { return shared_at<u32>(C.presence_offset() + 4 * stage()); }
  INLINE void wait_empty() const { barrier(C.all_stages() + stage()).wait(phase_ ^ 1); }
  INLINE void wait_full() const { full_barrier().wait(phase_); }

  INLINE void release() const {
    Barrier& empty = barrier(C.all_stages() + stage());
    __syncwarp();
    if constexpr (C.sharers() > 1) {
      if (lane_id() < C.sharers()) empty.arrive_in(lane_id(), 1);
    } else {
      if (elect_one()) empty.arrive();
    }
  }

  // By no more than its stages.
  INLINE void advance(int steps = 1) {
    index_ += steps;
    if (index_ < C.stages) return;
    index_ -= C.stages;
    phase_ ^= 1;
  }

 private:
  static INLINE Barrier& barrier(int index) {
    return shared_at<Barrier>(C.barriers_offset() + 8 * index);
  }

  int first_;
  int index_;
  u32 phase_ = 0;
};

// The producers of a slice take its steps in turn, from job to job.
template <FineWgmmaConfig C>
class FineProducer {
 public:
  INLINE FineProducer(const LinearOperands& operands, const SplitKTables& tables,
                      const TokenMaps& x_maps, int producer)
      : operands_(operands),
        tables_(tables),
        x_maps_(x_maps),
        ring_(producer % C.slices, producer / C.slices),
        first_(producer) {}

  // The first tiles fill the ring while the kernel ahead still runs. The second CTA of a pair may
  // have no tokens.
  INLINE void load(const WorkItem& item, i64 token) {
    Steps<C, kStride> steps(operands_, tables_, item, first_);
    const int tokens = max(0, tokens_from<C>(operands_, token));
    const int first_line = blockIdx.x % C.x_sharers * kBoxTokens;
    const TensorMap* const x = x_maps_.for_rows<kBoxTokens>(tokens - first_line);
    int early = 0;
    if (is_first_) {
      if (tokens > first_line) prefetch_map(x);
      const int room = share_of<kStride>(min(item.count, C.all_stages()), first_);
      FineRing<C> ring = ring_;
#pragma unroll 1
      for (; early < room; ++early, ring.advance(C.producers()))
        load_tiles(ring, steps.at(early), tokens);
      wait_for_previous_kernel();
      is_first_ = false;
    }
#pragma unroll 1
    for (int i = 0; i < steps.count(); ++i, ring_.advance(C.producers())) {
      const Step<C> step = steps.at(i);
      if (i >= early) {
        ring_.wait_empty();
        load_tiles(ring_, step, tokens);
      }
      if (tokens <= first_line || !elect_one()) continue;
      const u32 to = shared_address(shared_memory) + panel_offset<C>(ring_.stage()) +
                     first_line * kPanelRowBytes;
      const int line = static_cast<int>(token) + first_line;
      if constexpr (C.x_sharers > 1) {
        load_box_for_pair(to, x, step.col, line, ring_.full_barrier());
      } else {
        load_box(to, x, step.col, line, ring_.full_barrier());
      }
    }
    first_ += steps.count() * kStride - item.count;
  }

 private:
  static constexpr int kStride = C.slices * C.producers();
  static constexpr int kBoxTokens = C.tokens / C.x_sharers;

  INLINE void load_tiles(const FineRing<C>& ring, const Step<C>& step, int tokens) const {
    if (!elect_one()) return;
    u32 bytes = tokens * kPanelRowBytes;
    UNROLL
    for (int slab = 0; slab < C.slabs; ++slab) bytes += step.has(slab) ? step.bytes(slab) : 0;
    if constexpr (C.gaps) ring.presence() = step.presence();
    ring.full_barrier().arrive_expecting(bytes);
    UNROLL
    for (int slab = 0; slab < C.slabs; ++slab) {
      if (!step.has(slab)) continue;
      const u32 to = shared_address(shared_memory) + tile_offset<C>(ring.stage(), slab);
      if constexpr (C.w_sharers == 1) {
        load_range(to, step.tile(operands_, slab), step.bytes(slab), ring.full_barrier(),
                   reads_weights_once<C>(operands_));
      } else if (slab % C.w_sharers == blockIdx.x % C.w_sharers) {
        load_range_for_pair(to, step.tile(operands_, slab), step.bytes(slab), ring.full_barrier());
      }
    }
  }

  const LinearOperands& operands_;
  const SplitKTables& tables_;
  const TokenMaps& x_maps_;
  FineRing<C> ring_;
  int first_;  // of its steps in the next work item
  bool is_first_ = true;
};

template <FineWgmmaConfig C>
class FineConsumer {
 public:
  INLINE explicit FineConsumer(int warp)
      : strip_(warp % 4), slab_(warp / 4 % C.slabs), slice_(warp / 4 / C.slabs), ring_(slice_) {}

  INLINE void multiply(const WorkItem& item) {
    UNROLL
    for (float& each : acc_) each = 0;
    const int steps = from_lane(share_of<C.slices>(item.count, slice_), 0);
    if constexpr (C.ahead) {
      multiply_ahead(steps);
    } else {
      multiply_in_turn(steps);
    }
  }

  template <class Staged>
  INLINE void put(const Staged& staged) const {
    UNROLL
    for (int n = 0; n < C.tokens / 8; ++n) {
      staged.put(acc_ + 4 * n, staged_slice<C>(slab_, slice_), 8 * n,
                 first_row<C>(slab_) + 16 * strip_);
    }
  }

  // The warpgroup transposes its outputs into its box of Y, which TMA stores while it goes on.
  INLINE void store(const LinearOperands& operands, const TensorMap* y, const WorkItem& item,
                    i64 token) const {
    const u32 first_output =
        item.first_output + (blockIdx.x % C.x_sharers * C.slabs + slab_) * kTileSide;
    if (first_output >= operands.rows) return;
    const u32 row = first_output + 16 * strip_;
    const u32 box = shared_address(shared_memory) + C.boxes_offset() + slab_ * C.box_bytes();
    const u32 line =
        box + swizzle<kPanelRowBytes>((lane_id() / 16 * 8 + lane_id() % 8) * kPanelRowBytes +
                                      (2 * strip_ + lane_id() / 8 % 2) * 16);
    const bool is_storer = threadIdx.x % kWarpgroupSize == 0;
    u16 bias[2][const_max(1, C.epilogue.bias_lines())] = {};
    UNROLL
    for (int i = 0; i < 2 * C.epilogue.bias_lines(); ++i) {
      const u32 own = row + i % 2 * 8 + lane_id() / 4;
      if (own < operands.rows)
        bias[i % 2][i / 2] = static_cast<const u16*>(operands.bias)[i / 2 * operands.rows + own];
    }
    UNROLL
    for (int first = 0; first < C.tokens; first += C.box_tokens()) {
      if (token + first >= operands.batch) return;
      u32 squares[C.box_tokens() / 16][4];
      UNROLL
      for (int i = 0; i < C.box_tokens() / 4; ++i) {
        const int eight = first / 8 + i / 2;
        squares[i / 4][i % 4] = finished(operands, acc_ + 4 * eight + i % 2 * 2, token + 8 * eight,
                                         row + i % 2 * 8, bias[i % 2]);
      }
      if (is_storer) wait_for_store_reads();
      wait_at_named_barrier(2 + slab_, kWarpgroupSize);
      UNROLL
      for (int i = 0; i < C.box_tokens() / 16; ++i)
        store_matrices<true>(line + 16 * i * kPanelRowBytes, squares[i]);
      fence_shared_for_tma();
      wait_at_named_barrier(2 + slab_, kWarpgroupSize);
      if (is_storer) {
        store_box(y, first_output, static_cast<int>(token) + first, box);
        commit_stores();
      }
      __syncwarp();
    }
  }

 private:
  INLINE void multiply_in_turn(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps, ring_.advance()) {
      ring_.wait_full();
      if (!C.gaps || (from_lane(ring_.presence(), 0) >> slab_ & 1) != 0) {
        Fragments<C> w;
        pin_registers(acc_);
        start_products(w);
        wgmma_wait<0>();
        pin_registers(acc_);
      }
      ring_.release();
    }
  }

  // Two sets of fragments, so that one tile's products queue up behind those of the last.
  INLINE void multiply_ahead(int steps) {
    static_assert(!C.gaps, "a stage that is held across a gap could stop the ring");
    if (steps == 0) return;
    Fragments<C> even;
    Fragments<C> odd;
    const auto follow = [&](Fragments<C>& w) {
      const FineRing<C> last = ring_;
      ring_.advance();
      ring_.wait_full();
      start_products(w);
      wgmma_wait<1>();
      last.release();
    };
    pin_registers(acc_);
    ring_.wait_full();
    start_products(even);
#pragma unroll 1
    for (; steps > 2; steps -= 2) {
      follow(odd);
      follow(even);
    }
    if (steps == 2) follow(odd);
    wgmma_wait<0>();
    pin_registers(acc_);
    ring_.release();
    ring_.advance();
  }

  INLINE void start_products(Fragments<C>& w) {
    w.load(tile_offset<C>(ring_.stage(), slab_), strip_);
    const u32 x16 =
        descriptor_address(shared_address(shared_memory) + panel_offset<C>(ring_.stage()));
    const auto x = [&](int token, int col) {
      return tile_descriptor<kPanelRowBytes>(x16 + (token * kPanelRowBytes + 2 * col) / 16);
    };
    UNROLL
    for (auto& words : w.values) pin_registers(words);
    wgmma_fence();
    constexpr int kWidth = const_min(C.tokens, C.bitmap ? 128 : 256);
    UNROLL
    for (int token = 0; token < C.tokens; token += kWidth) {
      float* const acc = acc_ + token / 2;
      if constexpr (C.bitmap) {
        UNROLL
        for (int k = 0; k < 4; ++k) wgmma<C.element, kWidth>(acc, w.values[k], x(token, 16 * k));
      } else {
        sparse_wgmma<C.element, kWidth, 0>(acc, w.values[0], w.places, x(token, 0));
        sparse_wgmma<C.element, kWidth, 1>(acc, w.values[1], w.places, x(token, 32));
      }
    }
    wgmma_commit();
  }

  // Of a square of eight rows by eight tokens, lane i has pair i % 4 of row i / 4.
  static INLINE u32 finished(const LinearOperands& operands, const float* acc, i64 token, u32 row,
                             const u16* bias) {
    u32 residual = 0;
    if constexpr (C.epilogue.residual) {
      const i64 own = token + lane_id() / 4;
      if (own < operands.batch && row < operands.rows) {
        residual =
            reinterpret_cast<const u32*>(static_cast<const u16*>(operands.residual) +
                                         own * operands.residual_stride + row)[lane_id() % 4];
      }
      residual = transpose_8x8(residual);
    }
    float y[2];
    UNROLL
    for (int i = 0; i < 2; ++i) {
      y[i] = visit_output<C.element, C.epilogue>(
          load_scale<C.epilogue>(operands, token + lane_id() % 4 * 2 + i),
          [&](int) { return acc[i]; }, [&](int line) { return bias[line]; },
          static_cast<u16>(residual >> 16 * i));
    }
    return Number<C.element>::narrow_pair(y[0], y[1]);
  }

  const int strip_;
  const int slab_;
  const int slice_;
  FineRing<C> ring_;
  float acc_[C.tokens / 2];
};

// Calls run(item, token) for each job of this persistent CTA. Those that run at the same time have
// a few tiles of tokens and as many work items as fit, so that L2 holds both.
template <FineWgmmaConfig C, class Run>
INLINE void for_each_job(const LinearOperands& operands, const SplitKTables& tables, u32 items,
                         Run run) {
  constexpr u32 kTokens = C.tokens * C.w_sharers;
  constexpr u32 kWidth = C.kJobTiles / C.w_sharers;
  const u32 tiles = (static_cast<u32>(operands.batch) + kTokens - 1) / kTokens;
  u32 job = blockIdx.x / C.sharers();
#pragma unroll 1
  for (u32 first = 0; first < tiles; first += kWidth) {
    const u32 width = min(kWidth, tiles - first);
#pragma unroll 1
    for (; job < items * width; job += gridDim.x / C.sharers()) {
      run(load_item(tables, job / width),
          i64{(first + job % width) * kTokens + blockIdx.x % C.w_sharers * C.tokens});
    }
    job -= items * width;
  }
}

template <FineWgmmaConfig C>
INLINE void run_jobs(const LinearOperands& operands, const SplitKTables& tables,
                     const TokenMaps& x_maps, const FineOutput& output, int warp) {
  constexpr int kConsumers = 4 * C.warpgroups();
  const auto items = static_cast<u32>(output.item_count);
  let_next_kernel_start();
  FineRing<C>::init();
  if (warp >= kConsumers) {
    if constexpr (C.borrows_registers()) give_up_registers<C.producer_registers()>();
    if (warp < kConsumers + C.producers()) {
      FineProducer<C> producer(operands, tables, x_maps, warp - kConsumers);
      for_each_job<C>(operands, tables, items,
                      [&](const WorkItem& item, i64 token) { producer.load(item, token); });
    }
  } else {
    if constexpr (C.borrows_registers()) take_registers<C.borrowed_registers()>();
    if (threadIdx.x == 0) prefetch_map(output.y_boxes);
    wait_for_previous_kernel();
    FineConsumer<C> consumer(warp);
    for_each_job<C>(operands, tables, items, [&](const WorkItem& item, i64 token) {
      consumer.multiply(item);
      consumer.store(operands, output.y_boxes, item, token);
    });
    wait_for_store_reads();
  }
  // The other CTA may still arrive at this one's barriers.
  if constexpr (C.sharers() > 1) {
    __syncwarp();
    arrive_at_cluster();
    wait_for_cluster();
  }
}

template <FineWgmmaConfig C>
INLINE void run_item(const LinearOperands& operands, const SplitKTables& tables,
                     const TokenMaps& x_maps, int warp) {
  constexpr int kConsumers = 4 * C.warpgroups();
  const auto [token, index] = find_fine_task<C>(operands);
  const WorkItem item = begin_item(tables, index);
  FineRing<C>::init();
  if (item.count == 0 || token >= operands.batch) return store_empty_rows<C>(operands, token, item);
  if (warp >= kConsumers)
    return FineProducer<C>(operands, tables, x_maps, warp - kConsumers).load(item, token);

  FineConsumer<C> consumer(warp);
  consumer.multiply(item);
  wait_for_previous_kernel();
  wait_at_named_barrier(1, kConsumers * kWarpSize);  // the accumulators take the place of the rings
  const Reduction<C, kConsumers * kWarpSize> staged(operands, token, item);
  consumer.put(staged);
  staged.store();
}

template <FineWgmmaConfig C>
INLINE void fine_wgmma(const LinearOperands& operands, const SplitKTables& tables,
                       const TokenMaps& x_maps, const FineOutput& output = {}) {
  const int warp = from_lane(threadIdx.x / kWarpSize, 0);
  if constexpr (C.persistent) {
    run_jobs<C>(operands, tables, x_maps, output, warp);
  } else {
    run_item<C>(operands, tables, x_maps, warp);
  }
}

}  // namespace kernels
