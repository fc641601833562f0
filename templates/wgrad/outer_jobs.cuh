// How the persistent CTAs of outer and outer_mma find their work.
#pragma once

#include "templates/wgrad/gradient.cuh"

namespace kernels {

struct OuterTables {
  const u32* jobs;
  const u32* job_experts;
};

// One split of one job.
template <OuterConfig C>
struct OuterTask {
  const u32* job;
  int split;
  int first_token;
  int steps;
  i64 token_limit;
  float empty_sum;

  INLINE Panel panel(int index) const { return {__ldg(job + index)}; }

  // A whole warp calls this. One branch that might diverge, anywhere in the loop over the tasks,
  // would take wgmma's descriptors out of the uniform registers.
  INLINE TilePair pair(int consumer, int index) const {
    const uint4 words =
        __ldg(reinterpret_cast<const uint4*>(job + kWarpSize) + index * C.consumers + consumer);
    return {from_lane(words.x, 0), from_lane(words.y, 0), {words.z, words.w}};
  }
};

// All CTAs go through the tokens at about the same pace, so they share X and dY in L2.
template <OuterConfig C, class Action>
INLINE void for_each_task(const GradientOperands& operands, const OuterTables& tables,
                          Action action) {
  constexpr u32 kSplits = C.gradient.splits;
  const u32 tasks = from_lane(__ldg(operands.counts + kJobs), 0) * kSplits;
#pragma unroll 1
  for (u32 task = blockIdx.x; task < tasks; task += gridDim.x) {
    const int split = task % kSplits;
    const u32 expert = C.gradient.experts > 0 ? __ldg(tables.job_experts + task / kSplits) : 0;
    const TokenShare share = share_of<C.gradient, C.tokens>(operands, expert, split);
    action(OuterTask<C>{tables.jobs + i64{task / kSplits} * C.job_words(), split,
                        static_cast<int>(share.first), static_cast<int>(share.steps), share.limit,
                        share.empty_sum});
  }
}

}  // namespace kernels
