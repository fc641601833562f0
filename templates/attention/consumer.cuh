// The consumers of attention_wgmma. A warpgroup has 64 own tokens. It starts a step's first product
// together with the last of the step before, so that the tensor cores work while it takes
// exponents.
#pragma once

#include "templates/attention/producer.cuh"
#include "templates/attention/rows.cuh"
#include "templates/common/weight_tile.cuh"

namespace kernels {

template <AttentionConfig C>
class AttentionConsumer {
 public:
  INLINE AttentionConsumer(const AttentionOperands& operands, int warp)
      : operands_(operands), warp_(warp), scale2_(operands.scale() * float(kLog2E)) {}

  INLINE void run() {
    if (warp_ / 4 == 1) ping_pong_arrive();
    for (;; ++ring_.jobs) {
      ring_.own().wait_full();
      const auto& record = ring_.job_record();
      const auto kind = static_cast<JobKind>(from_lane(static_cast<u32>(record.kind), 0));
      if (kind == JobKind::exit) return;
      if (kind == JobKind::empty) release_own();
      if constexpr (C.role == Role::output) {
        forward(record.job, kind == JobKind::steps);
      } else {
        backward(record.job, kind == JobKind::steps);
      }
    }
  }

 private:
  INLINE void forward(const Job<C>& job, bool has_steps) {
    HeadAccumulators<C> acc;
    Softmax<C> softmax;
    Fragments<C.step> weights;
    // Returns whether the step is the last.
    const auto weigh = [&](Scores<C>& scores) {
      pin_registers(scores);
      const u32 summary = step_summary();
      // A mod takes long, so it works from a copy of the record, after the release.
      u32 words[C.chunks()];
      if constexpr (C.mods_keys()) {
        UNROLL
        for (int p = 0; p < C.chunks(); ++p) words[p] = from_lane(ring_.step_record().words[p], 0);
      } else if (needs_mask(summary)) {
        softmax.hide(scores, sight(job), ring_.step_record().words);
      }
      ring_.first.release(ring_.first.stage());
      ring_.first.advance();
      if ((summary & kLastBit) != 0) release_own();
      if constexpr (C.mods_keys()) {
        softmax.modify(scores, sight(job), words);
        if (needs_mask(summary)) softmax.hide(scores, sight(job), words);
      }
      softmax.weigh(scores, scale2_);
      return (summary & kLastBit) != 0;
    };
    const auto start_values = [&] {
      ring_.second.wait_full();
      accumulate(acc, weights, ring_.streamed_address(ring_.second.stage(), 1));
      wgmma_commit();
    };
    const auto end_values = [&] {
      wgmma_wait<0>();
      pin_registers(acc);
      ring_.second.release(ring_.second.stage());
      ring_.second.advance();
    };

    if (has_steps) {
      Scores<C> first_scores;
      ring_.first.wait_full();
      start_scores<0>(first_scores, ring_.first.stage());
      wgmma_wait<0>();
      bool is_last = weigh(first_scores);
      narrow<C>(weights, first_scores);
      clear(acc);
      while (!is_last) {
        Scores<C> scores;
        ring_.first.wait_full();
        ping_pong_wait();
        start_scores<0>(scores, ring_.first.stage());
        start_values();
        ping_pong_arrive();
        wgmma_wait<1>();
        is_last = weigh(scores);
        finish_first(scores);
        end_values();
        softmax.rescale(acc);
        narrow<C>(weights, scores);
      }
      start_values();
      end_values();
    } else {
      clear(acc);
    }
    softmax.store(acc, operands_, job, warp_);
  }

  INLINE void backward(const Job<C>& job, bool has_steps) {
    HeadAccumulators<C> of_scores;
    HeadAccumulators<C, 1> of_values;
    SoftmaxGradient<C> gradient;
    Fragments<C.step> narrow_slopes;
    Fragments<C.step> narrow_weights;
    int held = 0;  // the stage of the step before

    const auto start_gradients = [&] {
      if (C.owns_keys()) accumulate(of_values, narrow_weights, ring_.streamed_address(held, 1));
      accumulate(of_scores, narrow_slopes, ring_.streamed_address(held, 0));
      wgmma_commit();
    };
    const auto release_held = [&] {
      ring_.first.release(held);
      if (C.owns_keys()) ring_.second.release(held);
    };
    // Returns whether it was the last.
    const auto step = [&](bool is_first) {
      Scores<C> weights;
      Scores<C> slopes;
      // Or the assembler would keep the descriptors out of the uniform registers.
      const int stage = from_lane(ring_.first.stage(), 0);
      if (!is_first) {
        ping_pong_wait();
        start_gradients();
      }
      ring_.first.wait_full();
      start_scores<0>(weights, stage);
      if (!is_first) {
        wgmma_wait<1>();
        release_held();
      }
      ring_.second.wait_full();
      start_scores<1>(slopes, stage);
      if (!is_first) ping_pong_arrive();
      if (is_first) gradient.begin(operands_, job, warp_);
      const u32 summary = step_summary();
      wgmma_wait<1>();
      pin_registers(weights);
      gradient.weigh(weights, scale2_, ring_.terms(stage), sight(job), ring_.step_record().words);
      finish_first(weights);
      wgmma_wait<0>();
      pin_registers(slopes);
      if (!C.owns_keys()) ring_.second.release(stage);
      if ((summary & kLastBit) != 0) release_own();
      gradient.differentiate(slopes, weights, ring_.terms(stage), sight(job),
                             ring_.step_record().words);
      if (needs_mask(summary))
        gradient.hide(slopes, weights, sight(job), ring_.step_record().words);
      narrow<C>(narrow_slopes, slopes);
      if (C.owns_keys()) narrow<C>(narrow_weights, weights);
      held = stage;
      ring_.first.advance();
      ring_.second.advance();
      return (summary & kLastBit) != 0;
    };

    if (has_steps) {
      bool is_last = step(true);
      clear(of_scores);
      clear(of_values);
      while (!is_last) is_last = step(false);
      start_gradients();
      wgmma_wait<0>();
      pin_registers(of_scores);
      if (C.owns_keys()) pin_registers(of_values);
      release_held();
    } else {
      clear(of_scores);
      clear(of_values);
    }
    gradient.store(of_scores, of_values, operands_, job, warp_);
  }

  // This is left until after a job's first step, which needs the registers.
  template <int Size>
  static INLINE void clear(float (&acc)[Size]) {
    UNROLL
    for (float& sum : acc) sum = 0;
  }

  // The assembler would wait for the product under way before it takes the exponents. It moves
  // nothing across a branch, and this barrier, which has been passed already, is a cheap one.
  INLINE void finish_first(Scores<C>& weights) const {
    pin_registers(weights);
    ring_.second.wait_full();
  }

  // Of the own and the streamed matrix with that number.
  template <int Matrix>
  INLINE void start_scores(Scores<C>& scores, int stage) const {
    const u32 own =
        descriptor_address(ring_.address(Matrix * C.tile_bytes() + warp_ / 4 * 64 * 128));
    const u32 streamed = descriptor_address(ring_.streamed_address(stage, Matrix));
    const auto part = [](u32 start, int rows, int k) {
      return tile_descriptor<128>(start + k / 4 * rows * 8 + k % 4 * 2);
    };
    wgmma_fence();
    wgmma<C.element, C.step, false, false, Into::nothing>(scores, part(own, C.tile, 0),
                                                          part(streamed, C.step, 0));
    UNROLL
    for (int k = 1; k < C.size_of(Matrix) / 16; ++k)
      wgmma<C.element, C.step>(scores, part(own, C.tile, k), part(streamed, C.step, k));
    wgmma_commit();
  }

  template <int Size>
  static INLINE void accumulate(float (&acc)[Size], Fragments<C.step>& factors, u32 streamed) {
    constexpr int kFirst = const_min(2 * Size, 128);  // columns, of the widest product
    constexpr int kRest = 2 * Size - kFirst;
    using First = WeightTile<TileShape{kFirst, C.step, true}>;
    const u32 start = First::address16(streamed, 0);
    pin_registers(acc);
    UNROLL
    for (int k = 0; k < C.step / 16; ++k) pin_registers(factors[k]);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < C.step / 16; ++k) {
      wgmma<C.element, kFirst, true>(acc, factors[k], First::descriptor(start, k));
      if constexpr (kRest > 0) {
        using Rest = WeightTile<TileShape{kRest, C.step, true}>;
        wgmma<C.element, kRest, true>(acc + kFirst / 2, factors[k],
                                      Rest::descriptor(Rest::address16(streamed, kFirst), k));
      }
    }
  }

  INLINE u32 step_summary() const { return from_lane(ring_.step_record().summary, 0); }
  INLINE bool needs_mask(u32 summary) const {
    return (summary & (kNeedsMaskBit | 1U << (kHiddenShift + warp_))) != 0;
  }
  INLINE Sight<C> sight(const Job<C>& job) const {
    return Sight<C>::of_strip(operands_, job, warp_);
  }
  INLINE void release_own() const { ring_.own().release(0); }

  // Ping-pong, so that the two warpgroups do not both want the tensor cores at once, and then both
  // the unit for exponents.
  INLINE void ping_pong_wait() const {
    if constexpr (C.tile == 128) wait_at_named_barrier(1 + warp_ / 4, 2 * kWarpgroupSize);
  }
  INLINE void ping_pong_arrive() const {
    if constexpr (C.tile == 128) arrive_at_named_barrier(2 - warp_ / 4, 2 * kWarpgroupSize);
  }

  const AttentionOperands& operands_;
  const int warp_;
  const float scale2_;
  AttentionRing<C> ring_;
};

}  // namespace kernels
