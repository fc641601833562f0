// What the consumers do with outputs that they have staged: RoPE, and the next norm's part. Going
// by way of the ring, it is the same for every feed, and its operands move in whole vectors.
#pragma once

#include "templates/linear/panel/ring.cuh"
#include "templates/ptx/grid.cuh"

namespace kernels {

// A run of a staged row.
template <PanelConfig C>
INLINE u16* staged_run(u32 offset, u32 token, u32 output) {
  constexpr int kRowBytes = C.output_box_cols() * 2;
  const u32 byte = 2 * output;
  return reinterpret_cast<u16*>(ring().bytes + offset + byte / kRowBytes * C.tokens * kRowBytes +
                                swizzle<kRowBytes>(token * kRowBytes + byte % kRowBytes));
}

template <PanelConfig C>
INLINE void wait_for_consumers() {
  wait_at_named_barrier(kProducerWarps,
                        kConsumerWarps<C> * kWarpSize);  // the producers have the lower ones
}

// All consumers call this. The angles take the registers that the head's accumulators have left.
template <PanelConfig C>
INLINE void rotate_staged_head(const PanelOperands& operands, u32 offset, u32 first_token,
                               int head) {
  using Share = HeadShare<C.element, C.rope>;
  constexpr int kThreads = kConsumerWarps<C> * kWarpSize;
  constexpr int kTeams = kThreads / C.rope.team();
  constexpr int kShares = (C.tokens + kTeams - 1) / kTeams;
  if (!Share::rotates(head) && operands.rope.cache_slots == 0) return;
  const auto token_of = [](int i) { return i * kTeams + threadIdx.x / C.rope.team(); };
  const auto is_staged = [&](int i) { return C.tokens % kTeams == 0 || token_of(i) < C.tokens; };

  wait_for_previous_kernel();
  Share shares[kShares];
  UNROLL
  for (int i = 0; i < kShares; ++i) {
    const u32 token = first_token + token_of(i);
    shares[i] = Share(operands.rope, token, head, is_staged(i) && token < operands.batch);
  }
  const auto weights = Share::load_weights(operands.rope, head);
  wait_for_consumers<C>();
  UNROLL
  for (int i = 0; i < kShares; ++i) {
    const auto staged = [&](int half) {
      return staged_run<C>(offset, token_of(i), Share::first(half));
    };
    const typename Share::Values z[2] = {
        Share::Values::load(staged(0), 0, is_staged(i) ? kRun : 0),
        Share::Values::load(staged(1), 0, is_staged(i) ? kRun : 0)};
    shares[i].finish(
        operands.rope, head, weights, [&](int half, int j) { return z[half][j]; },
        [&](int half, const auto& values) {
          if (is_staged(i) && Share::rotates(head)) Share::write(staged(half), values);
        });
  }
}

// All consumers call this, once the rows of an output step are staged.
template <PanelConfig C>
INLINE void leave_staged_rows(const NextNormOperands& next, const StepRecord& step, u32 offset,
                              u32 first_token, i64 batch) {
  using Values = Run<C.element, true>;
  constexpr int kRuns = C.outputs() / kRun;
  constexpr int kDown = kConsumerWarps<C> * kWarpSize / kRuns;
  const u32 output = threadIdx.x % kRuns * kRun;
  const int rows = step.info.rows();
  wait_for_consumers<C>();
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    const u32 first = step.list[row] + output;
    const Values weights =
        Values::load(ring().bytes + offset + rows * C.output_bytes() + row * C.addends_pitch() +
                         C.epilogue.bias_lines() * C.line_bytes(),
                     output, kRun);
#pragma unroll 2
    for (int line = 0; line < C.tokens; line += kDown) {
      const u32 token = line + threadIdx.x / kRuns;
      const bool is_staged = C.tokens % kDown == 0 || token < C.tokens;
      const Values y = Values::load(staged_run<C>(offset + row * C.output_bytes(), token, output),
                                    0, is_staged ? kRun : 0);
      next.leave<C.next_norm>(first_token + token, first, y, weights,
                              is_staged && first_token + token < batch && first < next.length);
    }
  }
}

}  // namespace kernels
