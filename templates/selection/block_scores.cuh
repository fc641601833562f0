// A CTA multiplies a tile of the query means of one key head's group by a tile of its key means.
// They stay in f32, so that the choice is not left to rounding. A thread has 4 x 4 scores.
#pragma once

#include "templates/selection/operands.cuh"

namespace kernels {

template <SelectionConfig C>
INLINE void block_scores(const SelectionWorkspace& room) {
  constexpr int kStep = 16;
  using Four = Vector<float, 4>;
  __shared__ Four tiles[2][kStep][kScoreTile / 4 + 1];  // transposed

  const u32 sizes[] = {u32(C.group() * room.query_blocks), u32(room.key_blocks)};
  const u32 across = (sizes[1] + kScoreTile - 1) / kScoreTile;
  const u32 down = (sizes[0] + kScoreTile - 1) / kScoreTile;
  const i64 key_head = blockIdx.x / across / down;  // among those of all sequences
  const u32 firsts[] = {blockIdx.x / across % down * kScoreTile, blockIdx.x % across * kScoreTile};

  // Past the end, the last mean stands in.
  const Four* from[2];
  Four next[2];
  UNROLL
  for (int side = 0; side < 2; ++side) {
    const i64 row = key_head * sizes[side] + min(firsts[side] + threadIdx.x / 4, sizes[side] - 1);
    from[side] =
        reinterpret_cast<const Four*>(room.means(side == 1) + row * C.head_size) + threadIdx.x % 4;
    next[side] = from[side][0];
  }

  const int row = threadIdx.x / 16;
  const int col = threadIdx.x % 16;
  Four sums[4] = {};
  for (int step = 0; step < C.head_size; step += kStep) {
    __syncthreads();
    UNROLL
    for (int side = 0; side < 2; ++side) {
      UNROLL
      for (int i = 0; i < 4; ++i)
        tiles[side][threadIdx.x % 4 * 4 + i][threadIdx.x / 16].at[threadIdx.x / 4 % 4] =
            next[side].at[i];
      if (step + kStep < C.head_size) next[side] = from[side][(step + kStep) / 4];
    }
    __syncthreads();
    UNROLL
    for (int k = 0; k < kStep; ++k) {
      const Four queries = tiles[0][k][row];
      const Four keys = tiles[1][k][col];
      UNROLL
      for (int i = 0; i < 16; ++i)
        sums[i / 4].at[i % 4] = fmaf(queries.at[i / 4], keys.at[i % 4], sums[i / 4].at[i % 4]);
    }
  }
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32 own = firsts[0] + 4 * row + i;
    if (own < sizes[0] && firsts[1] + 4 * col < sizes[1])
      reinterpret_cast<Four*>(room.scores(key_head * sizes[0] + own) + firsts[1])[col] = sums[i];
  }
}

}  // namespace kernels
