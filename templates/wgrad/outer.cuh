// Hopper's kernel for the weight gradient.
//
// A persistent CTA keeps a job's tiles in registers while all tokens pass. Four warps load the
// job's panels by TMA. Both of wgmma's operands are read transposed, and one of them is made of any
// two panels, since a descriptor names the distance between its halves.
#pragma once

#include "templates/common/pipeline.cuh"
#include "templates/ptx/wgmma.cuh"
#include "templates/wgrad/outer_jobs.cuh"

namespace kernels {

struct OuterMaps {
  const TensorMap* x_boxes;
  const TensorMap* dy_boxes;
};

constexpr int kOuterProducers = 4;

template <OuterConfig C>
using OuterPipeline = Pipeline<C.stages, C.barriers_offset()>;

template <OuterConfig C>
INLINE void load_panels(const OuterTask<C>& task, const OuterMaps& maps, const Images& images,
                        int producer, OuterPipeline<C>& pipeline) {
  const int position = lane_id() * kOuterProducers + producer;
  const Panel panel = position < C.panels ? task.panel(position) : Panel{Panel::kNone};
  const u32 bytes = __popc(__ballot_sync(kAllLanes, panel.word != Panel::kNone)) * C.panel_bytes();
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step, pipeline.advance()) {
    pipeline.wait_empty();
    __syncwarp();  // or the stage could come round again before a slow lane has looked
    if (lane_id() == 0) pipeline.full_barrier().arrive_expecting(bytes);
    __syncwarp();
    if (panel.word == Panel::kNone) continue;
    const u32 to = shared_address(shared_memory) + pipeline.stage() * C.stage_bytes() +
                   position * C.panel_bytes();
    const int token = task.first_token + step * C.tokens;
    if constexpr (C.gradient.window.exists()) {
      if (panel.of_x()) {
        const Pixel corner = corner_of<C.gradient.window>(images, token);
        const Tap tap = tap_of<C.gradient.window>(panel.index() * C.side);
        load_pixels<false>(to, maps.x_boxes, tap.channel, corner.x, corner.y, corner.image, tap.x,
                           tap.y, pipeline.full_barrier());
        continue;
      }
    }
    load_box(to, panel.of_x() ? maps.x_boxes : maps.dy_boxes, panel.index() * C.side, token,
             pipeline.full_barrier());
  }
}

template <OuterConfig C>
class OuterConsumer {
 public:
  INLINE OuterConsumer(const OuterTask<C>& task, int warpgroup)
      : task_(task), consumer_(warpgroup) {
    UNROLL
    for (int i = 0; i < C.pairs; ++i) {
      const TilePair pair = task.pair(consumer_, i);
      const u32 hub = pair.hub() * kPanel16;
      const u32 spokes =
          with_halves(pair.spoke(0) * kPanel16, (pair.spoke(1) - pair.spoke(0)) * kPanel16);
      a_[i] = kHubIsA ? hub : spokes;
      b_[i] = kHubIsA ? spokes : hub;
      count_ += pair.tiles != 0 ? 1 : 0;
    }
  }

  // Each count has a loop of its own, so that no branch lies between two products.
  template <int Count = C.pairs>
  INLINE void multiply(OuterPipeline<C>& pipeline) {
    if constexpr (Count > 0) {
      if (count_ < Count) return multiply<Count - 1>(pipeline);
    }
    pin<Count>();
    int previous = -1;
#pragma unroll 1
    for (int step = 0; step < task_.steps; ++step, pipeline.advance()) {
      const u32 stage16 =
          descriptor_address(shared_address(shared_memory) + pipeline.stage() * C.stage_bytes());
      pipeline.wait_full();
      wgmma_fence();
      UNROLL
      for (int i = 0; i < Count * C.tokens / 16; ++i) {
        const int pair = i / (C.tokens / 16);
        const u32 first = stage16 + i % (C.tokens / 16) * kDepthStep16<kRowBytes, true>;
        wgmma<C.element, kWidth, true, true>(acc_[pair],
                                             tile_descriptor<kRowBytes>(first + a_[pair]),
                                             tile_descriptor<kRowBytes>(first + b_[pair]));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (previous >= 0) pipeline.release(previous);
      previous = pipeline.stage();
    }
    wgmma_wait<0>();
    if (previous >= 0) pipeline.release(previous);
    pin<Count>();
  }

  INLINE void write(const GradientOperands& operands) const {
    const int m = from_lane(threadIdx.x / kWarpSize % 4 * 16, 0);
    UNROLL
    for (int i = 0; i < C.pairs; ++i) {
      const TilePair pair = task_.pair(consumer_, i);
      UNROLL
      for (int n = 0; n < kWidth; n += 32) {
        const u32 tile = (kHubIsA ? n : m) / C.side;
        if (tile >= pair.tiles) break;
        write_fragments<C.gradient, 4>(operands, task_.split, acc_[i] + n / 2,
                                       i64{tile == 0 ? pair.offsets[0] : pair.offsets[1]} * C.side,
                                       m % C.side, n % C.side, pair.hub_of_x() == kHubIsA);
      }
    }
  }

 private:
  // The A operand always has 64 lines: one panel of 64, or two of 32.
  static constexpr bool kHubIsA = C.side == 64;
  static constexpr int kWidth = kHubIsA ? 2 * C.side : C.side;
  static constexpr int kRowBytes = 2 * C.side;
  static constexpr u32 kPanel16 = C.panel_bytes() / 16;

  template <int Count>
  INLINE void pin() {
    UNROLL
    for (int i = 0; i < Count * kWidth / 2; ++i)
      pin_register(acc_[i / (kWidth / 2)][i % (kWidth / 2)]);
  }

  const OuterTask<C> task_;
  const int consumer_;
  int count_ = 0;
  u32 a_[C.pairs];
  u32 b_[C.pairs];
  float acc_[C.pairs][kWidth / 2] = {};
};

template <OuterConfig C>
INLINE void outer(const GradientOperands& operands, const OuterTables& tables,
                  const OuterMaps& maps) {
  constexpr int kConsumers = 4 * C.consumers;
  const int warp = from_lane(threadIdx.x / kWarpSize, 0);
  if (warp == kConsumers) {
    prefetch_map(maps.x_boxes);
    prefetch_map(maps.dy_boxes);
  }
  OuterPipeline<C>::template init<kConsumers>(warp, kOuterProducers);
  OuterPipeline<C> pipeline;
  if (warp >= kConsumers) {
    if constexpr (C.consumers > 1) give_up_registers<kHelperRegisters>();
    const Images images = operands.images;
    for_each_task<C>(operands, tables, [&](const OuterTask<C>& task) {
      load_panels(task, maps, images, warp - kConsumers, pipeline);
    });
  } else {
    if constexpr (C.consumers > 1) take_registers<consumer_registers(C.consumers)>();
    for_each_task<C>(operands, tables, [&](const OuterTask<C>& task) {
      OuterConsumer<C> consumer(task, warp / 4);
      consumer.multiply(pipeline);
      consumer.write(operands);
    });
    if constexpr (C.gradient.splits == 1)
      clear_spare_slots<C.gradient>(operands, kConsumers * kWarpSize);
  }
}

}  // namespace kernels
