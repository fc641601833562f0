// Attention on mma.sync, forward and backward, for sm_80 and later. A CTA takes one job, with a
// warp for each strip. Its tiles can be as low as a block of 16, which Hopper's cannot.
#pragma once

#include "templates/attention/copied.cuh"
#include "templates/attention/list_check.cuh"
#include "templates/attention/unreached.cuh"
#include "templates/ptx/grid.cuh"

namespace kernels {

template <AttentionConfig C>
class AttentionCta {
 public:
  INLINE AttentionCta(const AttentionOperands& operands, const AttentionLists& lists,
                      const Job<C>& job)
      : operands_(operands), lists_(lists), job_(job), scale2_(operands.scale() * float(kLog2E)) {}

  INLINE void forward() const {
    ForwardStrip<C> own;
    UNROLL
    for (int h = 0; h < 2; ++h) {
      const OwnRow<C> row(job_, strip(), h);
      own.load_queries(h, row.counts() ? row.start(operands_.q) : nullptr);
    }
    walk([&](const CopiedStep<C>& step, bool needs_mask) {
      own.add(step, needs_mask, sight(), scale2_);
    });
    own.softmax.store(own.acc, operands_, job_, strip());
  }

  INLINE void backward() const {
    copy_own<0>(C.owns_keys() ? operands_.k : operands_.q);
    copy_own<1>(C.owns_keys() ? operands_.v : operands_.d_o);
    if constexpr (C.walks_twice()) {
      gradients<true, false>();
      gradients<false, true>();
    } else {
      gradients<true, C.owns_keys()>();
    }
  }

 private:
  // `OfScores` is dQ or dK.
  template <bool OfScores, bool OfValues>
  INLINE void gradients() const {
    SoftmaxGradient<C> gradient;
    gradient.begin(operands_, job_, strip());
    HeadAccumulators<C> of_scores = {};
    HeadAccumulators<C, 1> of_values = {};
    walk([&](const CopiedStep<C>& step, bool needs_mask) {
      Scores<C> weights = {};
      Scores<C> slopes = {};
      add_own_scores<0>(weights, step);
      if (OfScores) add_own_scores<1>(slopes, step);
      gradient.weigh(weights, scale2_, step.terms(), sight(), step.words());
      gradient.differentiate(slopes, weights, step.terms(), sight(), step.words());
      if (needs_mask) gradient.hide(slopes, weights, sight(), step.words());
      if (OfScores) add_weighted<C>(of_scores, slopes, step.matrix(0));
      if (OfValues) add_weighted<C, 1>(of_values, weights, step.matrix(1));
    });
    gradient.template store<OfScores, OfValues>(of_scores, of_values, operands_, job_, strip());
  }

  static INLINE int strip() { return threadIdx.x / kWarpSize; }
  INLINE Sight<C> sight() const { return Sight<C>::of_strip(operands_, job_, strip()); }

  // These copies end with the first step's.
  template <int Matrix>
  INLINE void copy_own(const Tensor& from) const {
    copy_rows<C, Matrix, C.tile, C.tile>(
        Matrix * C.tile_bytes(),
        from.row(job_.sequence.slot, job_.head, job_.own().first + job_.start), from.token_stride,
        job_.own().length - job_.start);
  }

  template <int Matrix>
  static INLINE void add_own_scores(Scores<C>& scores, const CopiedStep<C>& step) {
    const auto own = [&](u32(&to)[4], int k) {
      load_square<C.tile>(to, Matrix * C.tile_bytes(), strip() * kStripRows, 16 * k, lane_id() % 16,
                          lane_id() / 16 * 8);
    };
    add_scores<C, Matrix>(scores, own, step.matrix(Matrix));
  }

  template <class Use>
  INLINE void walk(Use use) const {
    const auto copy = [&](const CopiedStep<C>& step, int chunk, Visit visit) {
      const int start = start_of(visit.word);
      const auto copy_matrix = [&](int which, const Tensor& from) {
        step.copy_chunk(which, chunk, from, job_.sequence.slot, visit.tag,
                        job_.streamed().first + start, job_.streamed().length - start);
      };
      copy_matrix(0, C.owns_keys() ? operands_.q : operands_.k);
      copy_matrix(1, C.owns_keys() ? operands_.d_o : operands_.v);
      if constexpr (C.owns_keys()) {
        const TermPair* const terms = operands_.terms(job_.sequence, visit.tag) + start / 2;
        for (int i = threadIdx.x; i < C.chunk / 2; i += C.warps() * kWarpSize)
          copy_async<16>(shared_address(step.terms() + chunk * C.chunk / 2 + i), terms + i, true);
      }
    };
    const JobRoute<C> route{job_, lists_};
    Walk<C, JobRoute<C>> walk(route, job_.sequence);
    for_each_step<C>(walk, 1U << (kHiddenShift + strip()), copy, use);
  }

  const AttentionOperands& operands_;
  const AttentionLists& lists_;
  const Job<C> job_;
  const float scale2_;
};

template <AttentionConfig C>
INLINE void attention_mma(const AttentionOperands& operands, const AttentionLists& lists) {
  wait_for_previous_kernel();
  fill_unreached<C, C.warps()>(operands, threadIdx.x / kWarpSize);
  if (cta_number() >= Job<C>::count(operands, lists)) return;
  Job<C> job = Job<C>::number(cta_number(), operands, lists);
  if (job.start >= job.own().capacity) return;
  // Each warp checks for itself, in its share of the pipeline's memory.
  constexpr int kWords = 2 * C.stages * C.step_bytes() / C.warps() / 4;
  u32* const bitmap = reinterpret_cast<u32*>(shared_memory) + threadIdx.x / kWarpSize * kWords;
  if (is_faulty<C, kWords>(job, lists, bitmap)) job.sequence.invalidate();
  const AttentionCta<C> cta(operands, lists, job);
  if constexpr (C.role == Role::output) {
    cta.forward();
  } else {
    cta.backward();
  }
}

}  // namespace kernels
