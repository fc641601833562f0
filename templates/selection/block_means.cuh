// A warp finds the mean of one block of Q or K. One without tokens gets zeros.
#pragma once

#include "templates/ptx/global.cuh"
#include "templates/selection/operands.cuh"

namespace kernels {

struct PooledTensors {
  Tensor q, k;
};

template <SelectionConfig C>
INLINE void block_means(const SelectionWorkspace& room, const SelectionSequences& batch,
                        const PooledTensors& tensors) {
  constexpr int kTeam = C.team();
  constexpr int kTeams = kWarpSize / kTeam;
  constexpr int kLoads = 8;  // in flight

  // Neighbouring warps take neighbouring heads, which most often lie side by side.
  const u32 query_jobs = u32(batch.sequences * C.heads * room.query_blocks);
  const bool of_keys = own_job() >= query_jobs;
  const u32 job = of_keys ? own_job() - query_jobs : own_job();
  const u32 heads = of_keys ? C.key_heads : C.heads;
  const u32 blocks = u32(of_keys ? room.key_blocks : room.query_blocks);
  if (job >= batch.sequences * heads * blocks) return;
  const int head = job % heads;
  const int block = job / heads % blocks;
  const int sequence = job / heads / blocks;

  const int side = of_keys ? C.block_cols : C.block_rows;
  const Span span = batch.span(sequence, of_keys);
  const int count = min(span.length - block * side, side);
  const int col = lane_id() % kTeam * kRun;
  const Tensor tensor = of_keys ? tensors.k : tensors.q;
  const u16* const start = tensor.row(sequence, head, span.start + block * side) + col;

  float sums[kRun] = {};
  for (int first = lane_id() / kTeam; first < count; first += kLoads * kTeams) {
    uint4 runs[kLoads];
    UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int token = first + i * kTeams;
      runs[i] = load_once(start + token * tensor.token_stride, token < count && col < C.head_size);
    }
    UNROLL
    for (const uint4& run : runs) {
      const u32 pairs[] = {run.x, run.y, run.z, run.w};
      UNROLL
      for (int i = 0; i < kRun; ++i)
        sums[i] += Number<C.element>::widen(pairs[i / 2] >> i % 2 * 16);
    }
  }
  Vector<float, kRun> means;
  UNROLL
  for (int i = 0; i < kRun; ++i) {
    UNROLL
    for (int bit = kTeam; bit < kWarpSize; bit *= 2)
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], bit);
    means.at[i] = sums[i] / float(max(count, 1));
  }
  float* const to =
      room.means(of_keys) + ((i64{sequence} * heads + head) * blocks + block) * C.head_size;
  if (lane_id() < kTeam && col < C.head_size) *reinterpret_cast<decltype(means)*>(to + col) = means;
}

}  // namespace kernels
