// Joins the partials that an attention kernel has left. A CTA takes one row: in decoding a query of
// a head, and else a token of one output of a job that was split.
#pragma once

#include "templates/attention/mods.cuh"  // the source defines them here too
#include "templates/attention/partials.cuh"
#include "templates/ptx/grid.cuh"
#include "templates/ptx/shared.cuh"

namespace kernels {

template <AttentionConfig C>
INLINE void join_row(const AttentionOperands& operands, i64 row, u16* to, i64 lse_index,
                     int output = 0) {
  constexpr int kWarps = C.join_warps();
  const int warp = threadIdx.x / kWarpSize;
  auto joined = JoinedRow<C>::template of<C.splits, kWarps>(partial<C>(operands, row, 0),
                                                            C.partial_floats(), warp);
  if constexpr (kWarps > 1) {
    auto* const shares = reinterpret_cast<typename JoinedRow<C>::Columns*>(shared_memory);
    shares[threadIdx.x] = joined.acc;
    __syncthreads();
    if (warp != 0) return;
    UNROLL
    for (int other = 1; other < kWarps; ++other)
      joined.add(shares[other * kWarpSize + lane_id()], 1);
  }
  joined.store(to, output_size<C>(output));
  if (C.role == Role::output) joined.store_lse(operands, lse_index);
}

template <AttentionConfig C>
INLINE void attention_join(const AttentionOperands& operands, const AttentionLists& lists = {}) {
  const i64 row = (i64{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if constexpr (C.decodes()) {
    join_row<C>(operands, row, operands.o.row(blockIdx.z, blockIdx.y, blockIdx.x), row);
  } else if (Job<C>::split_jobs(operands, lists) > 0) {
    const Job<C> job =
        Job<C>::number(blockIdx.z * Job<C>::per_sequence(operands, lists) + blockIdx.y * C.splits,
                       operands, lists);
    const int token = job.start + blockIdx.x % C.tile;
    if (token >= job.own().capacity) return;
    join_row<C>(operands, row,
                output_tensor<C>(operands, blockIdx.x / C.tile)
                    .row(job.sequence.slot, job.head, job.own().place(token, C.starts)),
                operands.lse_index<C>(job.sequence, job.head, token), blockIdx.x / C.tile);
  }
}

}  // namespace kernels
