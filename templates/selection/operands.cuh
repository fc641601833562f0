#pragma once

#include "templates/attention/operands.cuh"
#include "templates/selection/selection_config.cuh"

namespace kernels {

// The means are {sequences, heads, blocks, head size}, and the scores have a row for each of Q's.
struct SelectionWorkspace {
  void* workspace;
  i64 key_means_at;
  i64 scores_at;
  i64 score_pitch;
  i64 query_blocks;
  i64 key_blocks;

  INLINE float* means(bool of_keys) const { return at(of_keys ? key_means_at : 0); }
  INLINE float* scores(i64 row) const { return at(scores_at) + row * score_pitch; }
  INLINE float* at(i64 bytes) const {
    return reinterpret_cast<float*>(static_cast<char*>(workspace) + bytes);
  }
};

struct SelectionSequences {
  const void* query_starts;
  const void* query_lengths;
  const void* key_starts;
  const void* key_lengths;
  i64 sequences;
  i64 queries;
  i64 keys;

  INLINE Span span(int sequence, bool of_keys) const {
    return {static_cast<const int*>(of_keys ? key_starts : query_starts),
            static_cast<const int*>(of_keys ? key_lengths : query_lengths), sequence,
            static_cast<int>(of_keys ? keys : queries)};
  }
};

// The warp's number in the grid.
INLINE u32 own_job() { return blockIdx.x * kSelectionWarps + threadIdx.x / kWarpSize; }

}  // namespace kernels
