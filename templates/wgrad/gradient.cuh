// The operands of the weight gradient, and how its accumulators leave.
#pragma once

#include "templates/common/experts.cuh"
#include "templates/common/window.cuh"
#include "templates/wgrad/outer_config.cuh"

namespace kernels {

// Strides count elements.
struct GradientOperands {
  const void* x;
  i64 x_stride;
  const void* dy;
  i64 dy_stride;
  void* dw;
  void* shares;  // all of dW, once for each split
  i64 batch;
  i64 accumulate;
  i64 rows;
  i64 cols;
  i64 values;  // of dW, the spare slots included
  const u32* counts;
  const u32* slots;  // of the stored blocks, and then the spare ones
  const void* ends;
  Images images;
};

// A split's share of the batch, or of an expert's run of it, in whole steps.
struct TokenShare {
  i64 first;
  i64 steps;
  i64 limit;        // where that run ends
  float empty_sum;  // at which its accumulators start
};

// With experts, a whole warp calls this.
template <GradientShape G, int Step>
INLINE TokenShare share_of(const GradientOperands& operands, u32 expert, int split) {
  i64 start = 0;
  i64 limit = operands.batch;
  float empty_sum = 0;
  if constexpr (G.experts > 0) {
    const ExpertRuns<G.experts> runs(operands.ends, operands.batch);
    const ExpertTokens run = runs.run(expert);
    empty_sum = runs.empty_sum();
    start = run.first;
    limit = run.end;
  }
  const i64 steps = (limit - start + Step - 1) / Step;
  const i64 first = steps * split / G.splits;
  return {start + first * Step, steps * (split + 1) / G.splits - first, limit, empty_sum};
}

// Writes `Runs` runs of `Size` neighbouring values of dW, the i-th at index(i). All old values are
// read before any is written, which the compiler cannot know that it may do.
template <Element Result, int Runs, int Size, class Index>
INLINE void write_gradient(const GradientOperands& operands, Accumulator<Result> (&acc)[Runs][Size],
                           Index index) {
  using Values = Vector<Stored<Result>, Size>;
  if (operands.accumulate != 0) {
    Values old[Runs];
    UNROLL
    for (int i = 0; i < Runs; ++i) old[i] = load_vector<Result, Size>(operands.dw, index(i));
    UNROLL
    for (int i = 0; i < Runs * Size; ++i)
      acc[i / Size][i % Size] += Number<Result>::widen(old[i / Size].at[i % Size]);
  }
  UNROLL
  for (int i = 0; i < Runs; ++i)
    store_rounded<Result, Size>(static_cast<Stored<Result>*>(operands.dw) + index(i), acc[i]);
}

// The same for one split's accumulators, which go to the workspace if there are others.
template <GradientShape G, int Runs, int Size, class Index>
INLINE void write_share(const GradientOperands& operands, int split,
                        Accumulator<G.result> (&acc)[Runs][Size], Index index) {
  if constexpr (G.splits == 1) {
    write_gradient<G.result>(operands, acc, index);
  } else {
    constexpr Element kAccumulator = G.result == Element::f64 ? Element::f64 : Element::f32;
    Accumulator<kAccumulator>* const own =
        static_cast<Accumulator<kAccumulator>*>(operands.shares) + split * operands.values;
    UNROLL
    for (int i = 0; i < Runs; ++i) store_rounded<kAccumulator, Size>(own + index(i), acc[i]);
  }
}

// A warp's tensor-core accumulators of 16 by 8 * `Eights`, at (`m`, `n`) of the tile that starts at
// `tile` of dW, or of that tile's transpose.
template <GradientShape G, int Eights>
INLINE void write_fragments(const GradientOperands& operands, int split, const float* fragments,
                            i64 tile, int m, int n, bool transposed) {
  const int line = lane_id() / 4;
  const int pair = lane_id() % 4 * 2;
  const int odd = line % 2;
  float acc[2 * Eights][2];
  UNROLL
  for (int i = 0; i < 2 * Eights; ++i) {
    acc[i][0] = fragments[2 * i];
    acc[i][1] = fragments[2 * i + 1];
  }
  if (transposed) {
    // Neighbouring lines trade, so that each thread again holds two neighbours in dW.
    UNROLL
    for (auto& two : acc) {
      const float got = __shfl_xor_sync(kAllLanes, odd != 0 ? two[0] : two[1], 4);
      two[0] = odd != 0 ? got : two[0];
      two[1] = odd != 0 ? two[1] : got;
    }
    const i64 first = tile + i64{n + pair + odd} * G.block_cols + m + line - odd;
    write_share<G>(operands, split, acc,
                   [&](int i) { return first + i64{i / 2 * 8} * G.block_cols + i % 2 * 8; });
  } else {
    const i64 first = tile + i64{m + line} * G.block_cols + n + pair;
    write_share<G>(operands, split, acc,
                   [&](int i) { return first + i64{i % 2 * 8} * G.block_cols + i / 2 * 8; });
  }
}

// Where dW has the value that would be its i-th, if the stored blocks came first and in BSR order.
template <GradientShape G>
INLINE i64 in_slot(const GradientOperands& operands, u64 i) {
  return __ldg(operands.slots + i / G.block_values()) * G.block_values() + i % G.block_values();
}

// The first `threads` threads of each CTA call this.
template <GradientShape G>
INLINE void clear_spare_slots(const GradientOperands& operands, int threads) {
  constexpr int kMax = 16 / bytes_of(G.result);
  constexpr int kSize = G.block_values() % kMax == 0 ? kMax : 1;
  constexpr int kAtOnce = 4;  // slots are read before any is written, to wait for them only once
  if (operands.accumulate != 0) return;
  const i64 first = __ldg(operands.counts + kStoredBlocks) * G.block_values();
  const i64 step = i64{gridDim.x} * threads * kSize;
#pragma unroll 1
  for (i64 i = first + (i64{blockIdx.x} * threads + threadIdx.x) * kSize; i < operands.values;
       i += kAtOnce * step) {
    i64 offsets[kAtOnce];
    UNROLL
    for (int j = 0; j < kAtOnce; ++j)
      offsets[j] = in_slot<G>(operands, min(i + j * step, operands.values - 1));
    UNROLL
    for (int j = 0; j < kAtOnce; ++j) {
      if (i + j * step >= operands.values) break;
      *reinterpret_cast<Vector<Stored<G.result>, kSize>*>(
          static_cast<Stored<G.result>*>(operands.dw) + offsets[j]) = {};
    }
  }
}

}  // namespace kernels
