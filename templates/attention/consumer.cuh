// The consumers of attention_wgmma. A warpgroup has 64 own tokens. It starts a step's first product
// together with the last of the step before, so that the tensor cores work while it takes
// exponents.
#pragma once

#include "templates/attention/producer.cuh"
#include "templates/attention/score_tile.cuh"

namespace kernels {

template <AttentionConfig C>
class AttentionConsumer {
 public:
  INLINE AttentionConsumer(const AttentionOperands& operands, int warp)
      : operands_(operands), warp_(warp), scale2_(operands.scale() * float(kLog2E)) {}

  INLINE void run() {
    if (warp_ / 4 == 1) ping_pong_arrive();
    if (C.sliced && slice() == 1) advance(1);
    for (;; ++ring_.jobs) {
      ring_.own().wait_full();
      const auto& record = ring_.job_record();
      const auto kind = static_cast<JobKind>(from_lane(static_cast<u32>(record.kind), 0));
      if (kind == JobKind::exit) return;
      if constexpr (C.own_in_registers) load_own();
      if (C.own_in_registers || kind != JobKind::steps) release_own();
      if constexpr (C.role == Role::output) {
        forward(record.job, kind == JobKind::steps);
      } else if (C.ring > 0 && kind > JobKind::exit) {
        if constexpr (C.stores_scores()) {
          multiply_scores(record.job, kind == JobKind::query_steps);
        } else {
          SoftmaxGradient<C>().begin(operands_, record.job, strip());
        }
      } else {
        backward(record.job, kind == JobKind::steps);
      }
    }
  }

 private:
  // A failed try costs as much as several good ones gain, so it takes this many steps in a row
  // without a warning until the next.
  static constexpr int kWarySteps = 32;

  INLINE void forward(const Job<C>& job, bool has_steps) {
    HeadAccumulators<C> acc;
    Softmax<C, /*Tries=*/true> softmax;
    Fragments<C.step> weights;
    u32 summary = 0;
    // A mod takes long, so it works from a copy of the record, after the release. Its mask needs
    // no scores, and is found while their product runs.
    constexpr bool kMasksEarly = C.mask_in_bits && C.chunks() <= 2;
    u32 words[C.chunks()];
    MaskBits found[C.chunks()];
    const auto read_record = [&] {
      summary = step_summary();
      UNROLL
      for (int p = 0; p < C.chunks() && C.mods_keys(); ++p)
        words[p] = from_lane(step_words()[p], 0);
      if constexpr (kMasksEarly) {
        UNROLL
        for (int p = 0; p < C.chunks(); ++p)
          found[p] = (words[p] & kPartialBit) != 0 ? sight(job).mask_bits(words, p) : MaskBits{};
      }
    };
    const auto modify = [&](Scores<C>& scores) {
      pin_registers(scores);
      if (!C.mods_keys() && needs_mask(summary)) softmax.hide(scores, sight(job), step_words());
      ring_.first.release(ring_.first.stage());
      ring_.first.advance();
      release_own_after(summary);
      if constexpr (C.mods_keys()) {
        softmax.modify(scores, sight(job), words, kMasksEarly ? found : nullptr);
        if (needs_mask(summary)) softmax.hide(scores, sight(job), words);
      }
    };
    const auto weigh = [&](Scores<C>& scores) {
      softmax.weigh(scores, scale2_);
      wary_steps_ = softmax.take_warning() ? kWarySteps : max(wary_steps_ - 1, 0);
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
      read_record();
      wgmma_wait<0>();
      modify(first_scores);
      weigh(first_scores);
      narrow<C>(weights, first_scores);
      clear(acc);
      while ((summary & kLastBit) == 0) {
        Scores<C> scores;
        ring_.first.wait_full();
        ping_pong_wait();
        start_scores<0>(scores, ring_.first.stage());
        start_values();
        ping_pong_arrive();
        read_record();
        wgmma_wait<1>();
        modify(scores);
        // The warps may differ in this, but must all wait at one instruction.
        const bool tries = wary_steps_ == 0;
        if (!tries) {
          weigh(scores);
          finish_first(scores);
        }
        end_values();
        if (tries) {
          if (softmax.try_weighing(weights, scores, scale2_)) continue;
          weigh(scores);
        }
        softmax.rescale(acc);
        narrow<C>(weights, scores);
      }
      start_values();
      end_values();
    } else {
      clear(acc);
    }
    softmax.store(acc, operands_, job, warp_, C.checks_lists() && (summary & kFaultBit) != 0);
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
      const TermPair* const terms = ring_.terms(stage);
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
      if (is_first) gradient.begin(operands_, job, strip());
      const u32 summary = step_summary();
      wgmma_wait<1>();
      pin_registers(weights);
      gradient.weigh(weights, scale2_, terms, sight(job), step_words());
      finish_first(weights);
      wgmma_wait<0>();
      pin_registers(slopes);
      if (!C.owns_keys()) ring_.second.release(stage);
      release_own_after(summary);
      gradient.differentiate(slopes, weights, terms, sight(job), step_words());
      if (needs_mask(summary)) gradient.hide(slopes, weights, sight(job), step_words());
      narrow<C>(narrow_slopes, slopes);
      if (C.owns_keys()) narrow<C>(narrow_weights, weights);
      if constexpr (C.stores_scores())
        ScoreTile<C>::store(operands_, step_words()[ring_.kNote], strip(), narrow_slopes);
      held = stage;
      advance();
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
      if constexpr (C.sliced) {
        if (slice() == 0) {
          hand_over(of_values, held);
          take_over(of_scores, held);
        } else {
          hand_over(of_scores, held);
          take_over(of_values, held);
        }
        sync_warpgroups();
      }
      release_held();
    } else {
      clear(of_scores);
      clear(of_values);
    }
    if constexpr (C.stores_scores()) report();
    if constexpr (!C.sliced) {
      gradient.store(of_scores, of_values, operands_, job, strip());
    } else if (slice() == 0) {
      gradient.template store<true, false>(of_scores, of_values, operands_, job, strip());
    } else {
      gradient.template store<false, true>(of_scores, of_values, operands_, job, strip());
    }
  }

  // dQ = dS K. The job's head and tile are of the queries.
  INLINE void multiply_scores(const Job<C>& job, bool has_steps) {
    HeadAccumulators<C> acc;
    clear(acc);
    for (bool is_last = !has_steps; !is_last;) {
      const int stage = from_lane(ring_.first.stage(), 0);
      if constexpr (C.sliced) ping_pong_wait();
      ring_.first.wait_full();
      ring_.second.wait_full();
      if constexpr (C.sliced) ping_pong_arrive();
      ScoreTile<C>::multiply(acc, ring_.streamed_address(stage, 1), strip(),
                             ring_.streamed_address(stage, 0));
      is_last = (step_summary() & kLastBit) != 0;
      wgmma_wait<0>();
      pin_registers(acc);
      if (C.sliced && is_last) {
        if (slice() == 0) {
          take_over(acc, stage);
        } else {
          hand_over(acc, stage);
          sync_warpgroups();
        }
        sync_warpgroups();
      }
      ring_.first.release(stage);
      ring_.second.release(stage);
      advance();
    }
    report();
    if (slice() == 0) ScoreTile<C>::store_gradient(acc, operands_, job, strip());
  }

  // The warp has stored all its dS, or read it.
  INLINE void report() const {
    __syncwarp();
    if (elect_one()) add_releasing(ring_.job_record().finished, 1);
  }

  // Warpgroups that share a tile add up through the stages of their last steps.
  template <int Size>
  INLINE void hand_over(const float (&acc)[Size], int stage) const {
    float4* const to = exchange(stage);
    wait_at_named_barrier(4 + slice(), kWarpgroupSize);  // until all its warps have read the stage
    UNROLL
    for (int i = 0; i < Size; i += 4)
      to[i / 4 * kWarpgroupSize] = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
    fence_shared_for_tma();
  }

  template <int Size>
  INLINE void take_over(float (&acc)[Size], int stage) const {
    const float4* const from = exchange((stage + (slice() == 0 ? 1 : C.stages - 1)) % C.stages);
    sync_warpgroups();
    UNROLL
    for (int i = 0; i < Size; i += 4) {
      const float4 more = from[i / 4 * kWarpgroupSize];
      acc[i] += more.x;
      acc[i + 1] += more.y;
      acc[i + 2] += more.z;
      acc[i + 3] += more.w;
    }
  }

  INLINE float4* exchange(int stage) const {
    return reinterpret_cast<float4*>(shared_memory + ring_.streamed_offset(stage, 0)) +
           threadIdx.x % kWarpgroupSize;
  }
  static INLINE void sync_warpgroups() { meet_at_named_barrier(3, 2 * kWarpgroupSize); }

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

  INLINE void load_own() {
    const u32 row = (strip() * kStripRows + lane_id() % 16) * 128 + lane_id() / 16 * 16;
    UNROLL
    for (int matrix = 0; matrix < C.own_matrices(); ++matrix) {
      UNROLL
      for (int k = 0; k < C.width() / 16; ++k) {
        load_matrices(own_[matrix][k],
                      ring_.address(matrix * C.tile_bytes() + k / 4 * C.tile * 128 +
                                    swizzle<128>(row + k % 4 * 32)));
      }
    }
  }

  // Of the own and the streamed matrix with that number.
  template <int Matrix>
  INLINE void start_scores(Scores<C>& scores, int stage) const {
    const u32 own =
        descriptor_address(ring_.address(Matrix * C.tile_bytes() + strip() / 4 * 64 * 128));
    const u32 streamed = descriptor_address(ring_.streamed_address(stage, Matrix));
    const auto part = [](u32 start, int rows, int k) {
      return tile_descriptor<128>(start + k / 4 * rows * 8 + k % 4 * 2);
    };
    const auto multiply = [&]<Into To>(int k) {
      const u64 other = part(streamed, C.step, k);
      if constexpr (C.own_in_registers) {
        wgmma<C.element, C.step, false, To>(scores, own_[Matrix][k], other);
      } else {
        wgmma<C.element, C.step, false, false, To>(scores, part(own, C.tile, k), other);
      }
    };
    wgmma_fence();
    multiply.template operator()<Into::nothing>(0);
    UNROLL
    for (int k = 1; k < C.size_of(Matrix) / 16; ++k)
      multiply.template operator()<Into::accumulator>(k);
    wgmma_commit();
  }

  template <int Size>
  static INLINE void accumulate(float (&acc)[Size], Fragments<C.step>& factors, u32 streamed) {
    constexpr int kFirst = const_min(2 * Size, 128);  // columns, of the widest product
    constexpr int kRest = 2 * Size - kFirst;
    using First = WeightTile<TileShape{const_max(kFirst, 64), C.step, true}>;
    const u32 start = First::address16(streamed, 0);
    pin_registers(acc);
    UNROLL
    for (int k = 0; k < C.step / 16; ++k) pin_registers(factors[k]);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < C.step / 16; ++k) {
      wgmma<C.element, kFirst, true>(acc, factors[k], First::descriptor(start, k));
      if constexpr (kRest > 0) {
        using Rest = WeightTile<TileShape{const_max(kRest, 64), C.step, true}>;
        wgmma<C.element, kRest, true>(acc + kFirst / 2, factors[k],
                                      Rest::descriptor(Rest::address16(streamed, kFirst), k));
      }
    }
  }

  INLINE int strip() const { return C.sliced ? warp_ % 4 : warp_; }
  INLINE int slice() const { return C.sliced ? warp_ / 4 : 0; }
  // Warpgroups that share a tile see every other phase of a stage's barriers. Ping-pong keeps them
  // from taking the last that they saw for the next.
  INLINE void advance(int steps = C.sliced ? 2 : 1) {
    UNROLL
    for (int i = 0; i < steps; ++i) {
      ring_.first.advance();
      ring_.second.advance();
    }
  }
  INLINE const u32* step_words() const { return ring_.step_record().words; }
  INLINE u32 step_summary() const { return from_lane(ring_.step_record().summary, 0); }
  INLINE bool needs_mask(u32 summary) const {
    return (summary & (kNeedsMaskBit | 1U << (kHiddenShift + strip()))) != 0;
  }
  INLINE Sight<C> sight(const Job<C>& job) const {
    return Sight<C>::of_strip(operands_, job, strip());
  }
  INLINE void release_own() const { ring_.own().release(0); }
  INLINE void release_own_after(u32 summary) const {
    if (!C.own_in_registers && (summary & kLastBit) != 0) release_own();
  }

  // Ping-pong, so that the two warpgroups do not both want the tensor cores at once, and then both
  // the unit for exponents.
  INLINE void ping_pong_wait() const {
    if constexpr (C.warpgroups() == 2) wait_at_named_barrier(1 + warp_ / 4, 2 * kWarpgroupSize);
  }
  INLINE void ping_pong_arrive() const {
    if constexpr (C.warpgroups() == 2) arrive_at_named_barrier(2 - warp_ / 4, 2 * kWarpgroupSize);
  }

  const AttentionOperands& operands_;
  const int warp_;
  const float scale2_;
  AttentionRing<C> ring_;
  int wary_steps_ = 0;
  Fragments<C.width()> own_[C.own_matrices()];  // if the config says so
};

}  // namespace kernels
