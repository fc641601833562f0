// The end of a kernel whose warps hold mma.sync sums, perhaps of different slices of k: the sums
// meet in shared memory, are added in a fixed order, and leave in wide, coalesced stores.
#pragma once

#include "templates/linear.cuh"
#include "templates/ptx/shared.cuh"

namespace kernels {

// `C` is a config with tokens, tile_rows, slices, y_vector and threads().
template <auto C>
class StagedSums {
 public:
  // A warp's sums, in tiles of 16 tokens by 8 rows, which start at `token` and `row` of the CTA's.
  template <int TokenTiles, int RowTiles>
  static INLINE void put(const float (&sums)[TokenTiles][RowTiles][4], int slice, int token,
                         int row) {
    float* const own = at(slice, token + lane_id() / 4, row + lane_id() % 4 * 2);
    UNROLL
    for (int m = 0; m < least(2 * TokenTiles, C.tokens / 8); ++m) {
      UNROLL
      for (int n = 0; n < RowTiles; ++n) {
        const float* const pair = sums[m / 2][n] + m % 2 * 2;
        *reinterpret_cast<float2*>(own + m * 8 * kStride + n * 8) = {pair[0], pair[1]};
      }
    }
  }

  // Called by all threads, after each warp's put().
  static INLINE void store(const LinearOperands& operands, i64 first_token, i64 first_row) {
    // Narrower vectors where there would be too few to go round.
    constexpr int kSize = least(C.y_vector, most(1, C.tokens * C.tile_rows / C.threads()));
    constexpr int kPerToken = C.tile_rows / kSize;
    using Sums = Vector<float, kSize>;
    __syncthreads();
#pragma unroll 2
    for (int i = threadIdx.x; i < C.tokens * kPerToken; i += C.threads()) {
      const int token = i / kPerToken;
      const int row = i % kPerToken * kSize;
      Sums total = *reinterpret_cast<const Sums*>(at(0, token, row));
      UNROLL
      for (int slice = 1; slice < C.slices; ++slice) {
        const Sums part = *reinterpret_cast<const Sums*>(at(slice, token, row));
        UNROLL
        for (int j = 0; j < kSize; ++j) total.at[j] += part.at[j];
      }
      store_outputs<C.element, C.epilogue, kSize>(operands, first_token + token, first_row + row,
                                                  total.at);
    }
  }

 private:
  static constexpr int kStride = staged_stride(C.tile_rows);

  static INLINE float* at(int slice, int token, int row) {
    return reinterpret_cast<float*>(shared_memory) + (slice * C.tokens + token) * kStride + row;
  }
};

}  // namespace kernels
