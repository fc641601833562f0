// Hopper's kernel for experts, whose tokens are known only on the device.
//
// Persistent CTAs take jobs: a tile row of one expert's W, and some of its tokens. W is wgmma's A
// operand, so the tokens are the instruction's width, which each job picks for itself. A run is cut
// into equal parts, and is padded by less than 32 tokens in all. The warps beside the producer
// write the rows after the last run.
#pragma once

#include "templates/common/experts.cuh"
#include "templates/common/pipeline.cuh"
#include "templates/common/reset.cuh"
#include "templates/common/weight_tile.cuh"
#include "templates/linear/grouped_config.cuh"
#include "templates/linear/linear.cuh"
#include "templates/ptx/global.cuh"
#include "templates/ptx/grid.cuh"
#include "templates/ptx/warp.cuh"

namespace kernels {

struct GroupedParts {
  const TensorMap* x_boxes;
  const TensorMap* w_boxes;
  void* workspace;
  const u32* row_start;
  const u32* columns;
  const u32* slots;  // where the values hold each block
};

// A job without tokens ends the CTA.
struct GroupedJob {
  u32 first_token;
  u32 tokens;
  u32 first_output;
  u32 steps[2];  // of each pass
  u32 expert;
};

template <GroupedConfig C>
struct GroupedRing {
  using Steps = Pipeline<C.stages, C.barriers_offset()>;
  using Jobs = Pipeline<2, C.barriers_offset() + 16 * C.stages>;

  static_assert(2 * sizeof(GroupedJob) <= C.barriers_offset() - C.records_offset());

  INLINE GroupedJob& record() const {
    return reinterpret_cast<GroupedJob*>(shared_memory + C.records_offset())[jobs.stage()];
  }
  INLINE u32 x() const { return shared_address(shared_memory) + steps.stage() * C.stage_bytes(); }
  INLINE u32 w(int tile) const { return x() + C.x_bytes() + tile * C.w_bytes(); }

  Steps steps;
  Jobs jobs;
};

template <GroupedConfig C>
class GroupedProducer {
 public:
  INLINE GroupedProducer(const LinearOperands& operands, const GroupedParts& parts)
      : operands_(operands), parts_(parts) {}

  INLINE void run() {
    const u32 all = runs().template tiles<C.tokens>() * C.row_tiles();
    const u32 whole = all - min(all, u32(C.halved));
    for (u32 n = blockIdx.x; n < 2 * all - whole;
         n = C.dynamic ? take_job(parts_.workspace, 0) : n + gridDim.x) {
      const u32 job = n < whole ? n : whole + (n - whole) / 2;
      ExpertTokens tokens = even_share(job / C.row_tiles());
      if (n >= whole) tokens = share_of(tokens, (n - whole) % 2, 2);
      const u32 output = job % C.row_tiles() * C.tile_rows;
      if (!tokens.empty() && output < operands_.rows) run(tokens, output);
    }
    announce({});
  }

 private:
  static constexpr u32 kPerBlock = C.block_cols / C.tile_cols;
  static constexpr u32 kUnit = C.token_unit();
  static constexpr int kSides = C.epilogue.sides();

  // Reading them again for each job leaves the warp its few registers.
  INLINE ExpertRuns<C.experts> runs() const { return {operands_.ends, operands_.batch}; }

  static INLINE ExpertTokens share_of(ExpertTokens all, u32 part, u32 parts) {
    const u32 units = (all.end - all.first + kUnit - 1) / kUnit;
    const auto bound = [&](u32 i) {
      return min(all.end, all.first + kUnit * (i * (units / parts) + min(i, units % parts)));
    };
    return {all.expert, bound(part), bound(part + 1)};
  }

  INLINE ExpertTokens even_share(u32 tile) const {
    const ExpertRuns<C.experts> all = runs();
    const ExpertTokens full = all.template tile<C.tokens>(tile);
    const ExpertTokens run = all.run(full.expert);
    return share_of(run, (full.first - run.first) / C.tokens,
                    (run.end - run.first + C.tokens - 1) / C.tokens);
  }

  INLINE void announce(const GroupedJob& job) {
    ring_.jobs.wait_empty();
    if (lane_id() == 0) {
      ring_.record() = job;
      ring_.jobs.full_barrier().arrive();
    }
    __syncwarp();
    ring_.jobs.advance();
  }

  INLINE void run(ExpertTokens tokens, u32 output) {
    GroupedJob job{tokens.first, tokens.end - tokens.first, output, {}, tokens.expert};
    u32 first[2] = {};
    UNROLL
    for (int side = 0; side < kSides; ++side) {
      const u32* const bounds = parts_.row_start + output / C.block_rows +
                                (tokens.expert * kSides + side) * C.part_block_rows;
      first[side] = __ldg(bounds);
      job.steps[side] = (__ldg(bounds + 1) - first[side]) * kPerBlock;
    }
    announce(job);
    UNROLL
    for (int pass = 0; pass < C.passes(); ++pass)
      load_pass(job, job.steps[pass], first[pass], first[1] - first[0]);
  }

  // Lane i looks up the steps i, i + 32 and so on. Under `joint`, U's blocks are `apart` from G's.
  INLINE void load_pass(const GroupedJob& job, u32 steps, u32 first, u32 apart) {
    const u32 boxes = (job.tokens + kUnit - 1) / kUnit;
    const int row = job.first_output % C.block_rows;
    u32 column = 0;
    u32 block = 0;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, ring_.steps.advance()) {
      if (step % kWarpSize == 0) {
        block = first + min(step + lane_id(), steps - 1) / kPerBlock;
        column = __ldg(parts_.columns + block);
        if constexpr (C.has_slots) block = __ldg(parts_.slots + block);
      }
      const int inner = step % kPerBlock * C.tile_cols;
      const int x_col = from_lane(column, step) * C.block_cols + inner;
      const u32 own_block = from_lane(block, step) + lane_id() * apart;
      Barrier& full = ring_.steps.full_barrier();
      ring_.steps.wait_empty();
      if (lane_id() == 0)
        full.arrive_expecting(boxes * kUnit * C.tile_cols * 2 + C.tiles_per_stage() * C.w_bytes());
      __syncwarp();
      if (lane_id() < C.tiles_per_stage()) {
        const int w_row =
            C.w_transposed ? own_block * C.block_cols + inner : own_block * C.block_rows + row;
        WeightTile<C.tile()>::for_each_box(
            ring_.w(lane_id()), C.w_transposed ? row : inner,
            [&](u32 to, int w_col) { load_box(to, parts_.w_boxes, w_col, w_row, full); });
      }
      if (lane_id() < boxes) {
        load_box(ring_.x() + lane_id() * kUnit * C.tile_cols * 2, parts_.x_boxes, x_col,
                 job.first_token + lane_id() * kUnit, full);
      }
    }
  }

  const LinearOperands& operands_;
  const GroupedParts& parts_;
  GroupedRing<C> ring_;
};

template <GroupedConfig C>
class GroupedConsumer {
 public:
  INLINE GroupedConsumer(const LinearOperands& operands, int warp)
      : operands_(operands), warp_(warp) {}

  INLINE void run() {
    while (true) {
      ring_.jobs.wait_full();
      const GroupedJob& record = ring_.record();
      const GroupedJob job{record.first_token,
                           from_lane(record.tokens, 0),
                           record.first_output,
                           {from_lane(record.steps[0], 0), from_lane(record.steps[1], 0)},
                           record.expert};
      ring_.jobs.release(ring_.jobs.stage());
      ring_.jobs.advance();
      if (job.tokens == 0) return;
      run_narrowest<C.tokens>(job);
      __syncwarp();  // or the assembler would keep the descriptors out of the uniform registers
    }
  }

 private:
  using Tile = WeightTile<C.tile()>;
  template <int Width>
  using Accumulators = float[C.epilogue.sides() * C.slabs()][Width / 2];

  INLINE int first_row() const { return warp_ / 4 * C.slabs() * 64; }

  template <int Width>
  INLINE void run_narrowest(const GroupedJob& job) {
    if constexpr (Width > C.token_unit()) {
      if (job.tokens <= Width - C.token_unit()) return run_narrowest<Width - C.token_unit()>(job);
    }
    Accumulators<Width> acc = {};
    UNROLL
    for (int pass = 0; pass < C.passes(); ++pass) multiply<Width>(acc, pass, job.steps[pass]);
    UNROLL
    for (int slab = 0; slab < C.slabs(); ++slab) store<Width>(acc, slab, job);
  }

  template <int Width>
  INLINE void multiply(Accumulators<Width>& acc, int pass, u32 steps) {
    constexpr int kSlabs = C.tiles_per_stage() * C.slabs();
    const auto pin = [&] {
      UNROLL
      for (int i = 0; i < kSlabs; ++i) pin_registers(acc[pass * kSlabs + i]);
    };
    pin();
    int previous = -1;
#pragma unroll 1
    for (; steps > 0; --steps, ring_.steps.advance()) {
      ring_.steps.wait_full();
      const u32 x16 = descriptor_address(ring_.x());
      wgmma_fence();
      UNROLL
      for (int k = 0; k < C.tile_cols / 16; ++k) {
        UNROLL
        for (int i = 0; i < kSlabs; ++i) {
          const u32 w16 = Tile::address16(ring_.w(i / C.slabs()), first_row() + i % C.slabs() * 64);
          wgmma<C.element, Width, C.w_transposed>(acc[pass * kSlabs + i], Tile::descriptor(w16, k),
                                                  tile_descriptor<C.tile_cols * 2>(x16 + 2 * k));
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (previous >= 0) ring_.steps.release(previous);
      previous = ring_.steps.stage();
    }
    wgmma_wait<0>();
    if (previous >= 0) ring_.steps.release(previous);
    pin();
  }

  // Every eight accumulators of a thread are its part of 16 outputs by 16 tokens.
  template <int Width>
  INLINE void store(const Accumulators<Width>& acc, int slab, const GroupedJob& job) const {
    const u32 first = job.first_output + first_row() + slab * 64 + warp_ % 4 * 16;
    // Of the thread's two rows. One past the last reads the last one's, and is not stored.
    u16 biases[C.epilogue.sides()][2] = {};
    if constexpr (C.epilogue.bias) {
      const u16* const bias = bias_of<C.element, C.epilogue>(operands_, job.expert);
      UNROLL
      for (int i = 0; i < 2 * C.epilogue.sides(); ++i) {
        const u32 own =
            min(first + i % 2 * 8 + lane_id() / 4, static_cast<u32>(operands_.rows) - 1);
        biases[i / 2][i % 2] = bias[i / 2 * operands_.rows + own];
      }
    }
    const auto output = [&](int i) {
      return visit_output<C.element, C.epilogue>(
          {}, [&](int side) { return acc[side * C.slabs() + slab][i]; },
          [&](int side) { return biases[side][i / 2 % 2]; });
    };
    const u32 row = first + lane_id() % 2 * 8;
    const u32 token = lane_id() / 2 % 2 * 8 + lane_id() / 4;
    const u32 tokens = row < operands_.rows ? job.tokens : 0;
    u16* to = static_cast<u16*>(operands_.y) + (job.first_token + token) * operands_.y_stride + row;
    UNROLL
    for (int done = 0; done < Width; done += 16, to += 16 * operands_.y_stride) {
      u32 words[4];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        words[i] = transpose_8x8(
            Number<C.element>::narrow_pair(output(done / 2 + 2 * i), output(done / 2 + 2 * i + 1)));
      }
      const uint4 eight = transpose_in_quad(words);
      store_if(to, eight, done + token < tokens);
    }
  }

  const LinearOperands& operands_;
  const int warp_;
  GroupedRing<C> ring_;
};

template <GroupedConfig C>
INLINE void grouped(const LinearOperands& operands, const GroupedParts& parts) {
  constexpr int kConsumers = 4 * C.warpgroups;
  const int warp = from_lane(threadIdx.x / kWarpSize, 0);
  if (warp == kConsumers && lane_id() == 0) {
    prefetch_map(parts.x_boxes);
    prefetch_map(parts.w_boxes);
  }
  GroupedRing<C>::Steps::template init<kConsumers>(warp, 1);
  GroupedRing<C>::Jobs::template init<kConsumers>(warp, 1);
  if (warp >= kConsumers) {
    give_up_registers<kHelperRegisters>();
    wait_for_previous_kernel();  // the consumers act only on the producer's word
    if (warp > kConsumers) {
      constexpr int kOthers = (kConsumers + 1) * kWarpSize;
      return fill_last_rows<C.element, 8>(operands,
                                          ExpertRuns<C.experts>(operands.ends, operands.batch),
                                          threadIdx.x - kOthers, C.threads() - kOthers);
    }
    GroupedProducer<C>(operands, parts).run();
  } else {
    take_registers<registers_of_two(C.warpgroups)>();
    GroupedConsumer<C>(operands, warp).run();
  }
}

}  // namespace kernels
