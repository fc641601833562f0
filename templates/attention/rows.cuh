// What a warp does with its strip of 16 own tokens between the products. Of every eight columns, a
// thread has two neighbours in row lane / 4, and then the same two of the row eight below.
#pragma once

#include "templates/attention/partials.cuh"
#include "templates/attention/walk.cuh"
#include "templates/ptx/global.cuh"
#include "templates/ptx/warp.cuh"
#include "templates/ptx/wgmma.cuh"

namespace kernels {

template <AttentionConfig C>
using Scores = float[C.step / 2];
template <AttentionConfig C, int Output = 0>
using HeadAccumulators = float[C.padded_size(Output) / 2];
template <int Columns>
using Fragments = u32[Columns / 16][4];

constexpr int row_of(int sum) { return sum / 2 % 2; }

template <Element E>
INLINE float dot_of_runs(uint4 a, uint4 b) {
  const auto of_pairs = [](u32 x, u32 y) {
    using Value = Number<E>;
    return Value::widen(x) * Value::widen(y) + Value::widen(x >> 16) * Value::widen(y >> 16);
  };
  return of_pairs(a.x, b.x) + of_pairs(a.y, b.y) + of_pairs(a.z, b.z) + of_pairs(a.w, b.w);
}

// Accumulators become the A operand of the next product.
template <AttentionConfig C>
INLINE void narrow(Fragments<C.step>& to, const Scores<C>& from) {
  UNROLL
  for (int i = 0; i < C.step / 4; ++i)
    to[i / 4][i % 4] = Number<C.element>::narrow_pair(from[2 * i], from[2 * i + 1]);
}

// Writes row `h`, unless `to` is null.
template <AttentionConfig C, int Output = 0>
INLINE void store_row(u16* to, const HeadAccumulators<C, Output>& acc, int h, float factor,
                      bool is_zero) {
  UNROLL
  for (int col = 0; col < C.output_size(Output); col += 32) {
    u32 words[4];
    UNROLL
    for (int j = 0; j < 4; ++j) {
      const float* const pair = acc + col / 2 + 4 * j + 2 * h;
      words[j] = is_zero ? 0 : Number<C.element>::narrow_pair(pair[0] * factor, pair[1] * factor);
    }
    const uint4 eight = transpose_in_quad(words);
    if constexpr (C.output_size(Output) % 32 != 0) {
      if (col + lane_id() % 4 * 8 >= C.output_size(Output)) continue;
    }
    if (to != nullptr) *reinterpret_cast<uint4*>(to + col + lane_id() % 4 * 8) = eight;
  }
}

// The same in f32, to a partial.
template <AttentionConfig C, int Output = 0>
INLINE void store_row(float* to, const HeadAccumulators<C, Output>& acc, int h, float factor,
                      bool is_zero) {
  UNROLL
  for (int j = 0; j < C.output_size(Output) / 8; ++j) {
    const float* const pair = acc + 4 * j + 2 * h;
    reinterpret_cast<float2*>(to)[4 * j + lane_id() % 4] =
        is_zero ? float2{} : float2{pair[0] * factor, pair[1] * factor};
  }
}

// A thread's own token in row `h`, and where a tensor has it.
template <AttentionConfig C>
struct OwnRow {
  INLINE OwnRow(const Job<C>& of, int strip, int h)
      : OwnRow(of, strip * kStripRows + lane_id() / 4 + 8 * h) {}
  INLINE OwnRow(const Job<C>& of, int in_tile) : job(of), token(of.start + in_tile) {}

  INLINE bool counts() const { return token < job.own().length; }
  INLINE bool is_written() const { return token < job.own().capacity; }
  INLINE u16* start(const Tensor& tensor) const {
    return tensor.row(job.sequence.slot, job.head, job.own().place(token, C.starts));
  }
  INLINE u16* output(const Tensor& tensor) const { return is_written() ? start(tensor) : nullptr; }
  INLINE i64 lse_index(const AttentionOperands& operands) const {
    return operands.lse_index<C>(job.sequence, job.head, token);
  }
  // For the output with that number, if the job is a part.
  INLINE float* partial_of(const AttentionOperands& operands, int output) const {
    const u32 tile = u32(job.part) / C.splits * C.outputs() + output;
    return partial<C>(operands, tile * C.tile + token - job.start, u32(job.part) % C.splits);
  }

  const Job<C>& job;
  const int token;
};

// The online softmax. Exponents are to the base 2, and `scale2` includes that change. With `Tries`,
// a step may also go through try_weighing().
template <AttentionConfig C, bool Tries = false>
class Softmax {
 public:
  static INLINE void hide(Scores<C>& scores, const Sight<C>& sight, const u32* words) {
    sight.for_each(words, [&](int i, bool seen) { scores[i] = seen ? scores[i] : -infinity(); });
  }

  // This comes before hide(). A modified score has its scale already.
  static INLINE void modify(Scores<C>& scores, const Sight<C>& sight, const u32* words,
                            const MaskBits* found = nullptr) {
    if constexpr (C.mods_score) {
      sight.for_each_modified(scores, words,
                              [&](int i, float score, float /*slope*/) { scores[i] = score; });
    }
    if constexpr (C.mods_mask) {
      sight.for_each_partial(
          words, [&](int i, bool seen) { scores[i] = seen ? scores[i] : -infinity(); }, found);
    }
  }

  // Of all the parts that a row is joined from, only the first has the sink.
  static INLINE float sink2(const AttentionOperands& operands, int sequence, int head,
                            bool is_first) {
    if constexpr (C.mods_sink) {
      if (is_first) return mod_sink<C>(operands, {sequence, head}) * float(kLog2E);
    }
    return -infinity();
  }

  // Turns scores into weights. They are relative to a top score, which only a much larger one
  // replaces, so that most steps need not rescale the accumulators.
  INLINE void weigh(Scores<C>& scores, float scale2) {
    if constexpr (C.mods_score) scale2 = float(kLog2E);
    float parts[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLL
    for (int i = 4; i < C.step / 2; ++i) parts[i % 4] = fmaxf(parts[i % 4], scores[i]);
    float base[2];
    float factors[2] = {scale2, scale2};
    UNROLL
    for (int h = 0; h < 2; ++h) {
      const float own = __fmul_rn(scale2, fmaxf(parts[2 * h], parts[2 * h + 1]));
      const float slack = Tries ? __log2f(most_weight(h)) : kSlack;
      // Beside a huge top score, adding the slack to it could round up to twice as much.
      const float top = largest_of_quad(own - top_[h] > slack ? own : top_[h]);
      base[h] = top == -infinity() ? 0 : top;
      shrink_[h] = top == top_[h] ? 1 : fast_exp2(top_[h] - top);
      has_jumped_ |= (top != top_[h]) & (top_[h] != -infinity());
      top_[h] = top;
      total_[h] *= shrink_[h];
    }
    if constexpr (C.mods_score) {
      // Huge scores are rounded first, so that the top one less itself is 0.
      UNROLL
      for (int h = 0; h < 2; ++h) factors[h] = is_huge(h) ? 1 : scale2;
      UNROLL
      for (int i = 0; i < C.step / 2; ++i)
        scores[i] = __fmul_rn(scores[i], is_huge(row_of(i)) ? scale2 : 1);
    }
    float sums[2];
    UNROLL
    for (int i = 0; i < C.step / 2; ++i) {
      const int h = row_of(i);
      scores[i] = fast_exp2(fmaf(scores[i], factors[h], -base[h]));
      sums[h] = i > 2 * h ? sums[h] + scores[i] : Tries ? scores[i] : total_[h] + scores[i];
    }
    UNROLL
    for (int h = 0; h < 2; ++h) total_[h] = Tries ? total_[h] + sums[h] : sums[h];
  }

  // Finds the weights without looking for the top score. It succeeds only if their sums show that
  // weigh() would have kept the last one, and then gives the same bits. In a row that has none yet,
  // any key overflows.
  INLINE bool try_weighing(Fragments<C.step>& weights, const Scores<C>& scores, float scale2) {
    constexpr float kLowest = -3.4028235e38f;
    constexpr float kMargin = 0.99f;  // for the rounding in weigh()
    if constexpr (C.mods_score) scale2 = float(kLog2E);
    const float base[2] = {fmaxf(top_[0], kLowest), fmaxf(top_[1], kLowest)};
    float sums[2];
    UNROLL
    for (int i = 0; i < C.step / 4; ++i) {
      const int h = row_of(2 * i);
      const float first = fast_exp2(fmaf(scores[2 * i], scale2, -base[h]));
      const float second = fast_exp2(fmaf(scores[2 * i + 1], scale2, -base[h]));
      sums[h] = (i < 2 ? first : sums[h] + first) + second;
      weights[i / 4][i % 4] = Number<C.element>::narrow_pair(first, second);
    }
    // Or the compiler would leave the conversions until after the vote.
    UNROLL
    for (auto& fragment : weights) pin_registers(fragment);
    const bool is_large[2] = {sums[0] > kMargin * most_weight(0),
                              sums[1] > kMargin * most_weight(1)};
    has_jumped_ =
        (is_large[0] & (top_[0] != -infinity())) | (is_large[1] & (top_[1] != -infinity()));
    if (__any_sync(kAllLanes, is_large[0] | is_large[1])) return false;
    total_[0] += sums[0];
    total_[1] += sums[1];
    return true;
  }

  // After weigh(): whether the step speaks against trying. A huge top score forbids it.
  INLINE bool take_warning() {
    const bool warns = __any_sync(kAllLanes, has_jumped_ | is_huge(0) | is_huge(1));
    has_jumped_ = false;
    return warns;
  }

  // Makes the accumulators of earlier steps relative to the same.
  INLINE void rescale(HeadAccumulators<C>& acc) const {
    if (__all_sync(kAllLanes, shrink_[0] == 1 && shrink_[1] == 1)) return;
    UNROLL
    for (int i = 0; i < C.padded_size(0) / 2; ++i) acc[i] *= shrink_[row_of(i)];
  }

  struct End {
    bool is_empty;
    float factor;
    float lse2;
  };
  INLINE End end(int h, bool counts, bool is_invalid, float sink2) const {
    const float sum = sum_of_quad(total_[h]);
    const float total = is_invalid ? not_a_number() : counts ? sum : 0;
    if constexpr (C.mods_sink) {
      if (counts && sink2 != -infinity()) {
        const float top = fmaxf(top_[h], sink2);
        const float shrink = fast_exp2(top_[h] - top);
        const float all = total * shrink + fast_exp2(sink2 - top);
        return {false, shrink * fast_reciprocal(all), top + __log2f(all)};
      }
    }
    const bool is_empty = total == 0;
    return {is_empty, fast_reciprocal(total), is_empty ? -infinity() : top_[h] + __log2f(total)};
  }

  INLINE void store_partial(float* to, const HeadAccumulators<C>& acc, int h,
                            const End& last) const {
    store_row<C>(to, acc, h, last.factor, last.is_empty);
    if (lane_id() % 4 == 0) to[C.joined_size()] = last.lse2;
  }

  INLINE void store(const HeadAccumulators<C>& acc, const AttentionOperands& operands,
                    const Job<C>& job, int strip, bool is_faulty = false) const {
    UNROLL
    for (int h = 0; h < 2; ++h) {
      const OwnRow<C> row(job, strip, h);
      const End last = end(h, row.counts(), is_faulty || job.sequence.is_invalid(),
                           sink2(operands, job.sequence.index, job.head,
                                 !job.is_part() || u32(job.part) % C.splits == 0));
      if (job.is_part()) {
        store_partial(row.partial_of(operands, 0), acc, h, last);
        continue;
      }
      store_row<C>(row.output(operands.o), acc, h, last.factor, last.is_empty);
      if (operands.lse != nullptr && row.is_written() && lane_id() % 4 == 0)
        static_cast<float*>(operands.lse)[row.lse_index(operands)] = last.lse2 * kLogOf2;
    }
  }

 private:
  static constexpr int kSlack = 3;  // to the base 2

  // With `Tries`, a key may pass the slack as far as the earlier ones outweigh it.
  INLINE float most_weight(int h) const { return fminf(total_[h] + (1 << kSlack), 256); }
  INLINE bool is_huge(int h) const { return (fabsf(top_[h]) > 1024) & (top_[h] != -infinity()); }

  float top_[2] = {-infinity(), -infinity()};
  float total_[2] = {};
  float shrink_[2];
  bool has_jumped_ = false;
};

// The way back through the softmax: P = exp(S - lse), and dS = P (dP - delta), where a query's
// delta is dO . O less the gradient of its lse. The scale is left to the very end.
template <AttentionConfig C>
class SoftmaxGradient {
 public:
  // Finds the own queries' terms, and leaves them for the keys' kernel. The parts of a job all
  // write the same.
  INLINE void begin(const AttentionOperands& operands, const Job<C>& job, int strip) {
    if constexpr (C.role == Role::query_gradient) {
      constexpr int kLoads = (C.size_of(1) + 31) / 32;
      uint4 o[2][kLoads];
      uint4 d_o[2][kLoads];
      UNROLL
      for (int h = 0; h < 2; ++h) {
        const OwnRow<C> row(job, strip, h);
        UNROLL
        for (int i = 0; i < kLoads; ++i) {
          const int col = 32 * i + lane_id() % 4 * 8;
          const bool is_inside = C.size_of(1) % 32 == 0 || col < C.size_of(1);
          o[h][i] = load_once(row.start(operands.o) + col, row.counts() && is_inside);
          d_o[h][i] = load_once(row.start(operands.d_o) + col, row.counts() && is_inside);
        }
        const auto of_row = [&](const void* values, float otherwise) {
          return values != nullptr && row.counts()
                     ? static_cast<const float*>(values)[row.lse_index(operands)]
                     : otherwise;
        };
        own_.lse2[h] = of_row(operands.lse, infinity());
        own_.delta[h] = of_row(operands.d_lse, 0);
      }
      UNROLL
      for (int h = 0; h < 2; ++h) {
        float product = 0;
        UNROLL
        for (int i = 0; i < kLoads; ++i) product += dot_of_runs<C.element>(o[h][i], d_o[h][i]);
        own_.lse2[h] *= float(kLog2E);
        // A mod may have made all scores minus infinity.
        if (C.mods_score && own_.lse2[h] == -infinity()) own_.lse2[h] = infinity();
        own_.delta[h] = sum_of_quad(product) - own_.delta[h];
        const OwnRow<C> row(job, strip, h);
        if (!row.counts() || lane_id() % 4 != 0) continue;
        TermPair& pair = operands.terms(job.sequence, job.head)[row.token / 2];
        pair.lse2[row.token % 2] = own_.lse2[h];
        pair.delta[row.token % 2] = own_.delta[h];
      }
    }
  }

  // `terms` are the step's, if it streams queries. For queries, the weights include the mod's
  // slope.
  INLINE void weigh(Scores<C>& scores, float scale2, const TermPair* terms, const Sight<C>& sight,
                    const u32* words) const {
    if constexpr (!C.mods_score) {
      UNROLL
      for (int i = 0; i < C.step / 2; ++i)
        scores[i] = fast_exp2(fmaf(scores[i], scale2, -lse2(terms, i)));
    } else if constexpr (!kWeighsLate) {
      sight.for_each_modified(scores, words, [&](int i, float score, float slope) {
        scores[i] = weight_of(score, lse2(terms, i)) * slope;
      });
    }
  }

  INLINE void differentiate(Scores<C>& slopes, Scores<C>& weights, const TermPair* terms,
                            const Sight<C>& sight, const u32* words) const {
    if constexpr (kWeighsLate) {
      sight.for_each_modified(weights, words, [&](int i, float score, float slope) {
        weights[i] = weight_of(score, lse2(terms, i));
        slopes[i] = weights[i] * slope * (slopes[i] - delta(terms, i));
      });
    } else {
      UNROLL
      for (int i = 0; i < C.step / 2; ++i) slopes[i] = weights[i] * (slopes[i] - delta(terms, i));
    }
    if constexpr (C.mods_mask) sight.for_each_partial(words, keeper(slopes, weights));
  }

  // This comes last, since what is not seen may be anything, the terms of absent queries too.
  static INLINE void hide(Scores<C>& slopes, Scores<C>& weights, const Sight<C>& sight,
                          const u32* words) {
    sight.for_each(words, keeper(slopes, weights));
  }

  // `of_scores` are the accumulators for dQ or dK.
  template <bool OfScores = true, bool OfValues = C.owns_keys()>
  INLINE void store(const HeadAccumulators<C>& of_scores, const HeadAccumulators<C, 1>& of_values,
                    const AttentionOperands& operands, const Job<C>& job, int strip) const {
    const bool is_invalid = job.sequence.is_invalid();
    const float factor = is_invalid ? not_a_number() : operands.scale();
    UNROLL
    for (int h = 0; h < 2; ++h) {
      const OwnRow<C> row(job, strip, h);
      const auto store_both = [&](auto* first, auto* second) {
        if (OfScores) store_row<C>(first, of_scores, h, factor, !row.counts() && !is_invalid);
        if (OfValues)
          store_row<C, 1>(second, of_values, h, is_invalid ? not_a_number() : 1,
                          !row.counts() && !is_invalid);
      };
      if (job.is_part()) {
        store_both(row.partial_of(operands, 0), row.partial_of(operands, 1));
      } else {
        store_both(row.output(output_tensor<C>(operands, 0)), row.output(operands.d_v));
      }
    }
  }

 private:
  // Keys need the weights with and without the mod's slope, and have no registers for both.
  static constexpr bool kWeighsLate = C.owns_keys() && C.mods_slope;

  // The log-sum-exp of huge scores, as under a large negative bias, is too coarse to bound them.
  static INLINE float weight_of(float score, float lse2) {
    return fast_exp2(at_most(fmaf(score, float(kLog2E), -lse2), 0));
  }

  static INLINE auto keeper(Scores<C>& slopes, Scores<C>& weights) {
    return [&](int i, bool seen) {
      slopes[i] = seen ? slopes[i] : 0;
      if (C.owns_keys()) weights[i] = seen ? weights[i] : 0;
    };
  }

  INLINE float lse2(const TermPair* terms, int i) const {
    return C.owns_keys() ? of(terms, i).lse2[i % 2] : own_.lse2[row_of(i)];
  }
  INLINE float delta(const TermPair* terms, int i) const {
    return C.owns_keys() ? of(terms, i).delta[i % 2] : own_.delta[row_of(i)];
  }

  static INLINE const TermPair& of(const TermPair* terms, int sum) {
    return terms[sum / 4 * 4 + lane_id() % 4];
  }

  TermPair own_;
};

}  // namespace kernels
