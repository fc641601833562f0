// The gradient of the mod's sink, which is a key whose value is zero. A CTA adds it up over the
// queries of one sequence and head, with four lanes for each.
#pragma once

#include "templates/attention/rows.cuh"

namespace kernels {

struct SinkGradients {
  void* d_sinks;
};

template <AttentionConfig C>
INLINE void attention_sinks(const AttentionOperands& operands, const SinkGradients& output) {
  constexpr int kSize = C.size_of(1);
  __shared__ float of_warps[kSinkThreads / kWarpSize];
  if (output.d_sinks == nullptr) return;
  const int head = blockIdx.x;
  const Sequence sequence = operands.sequence<C>(blockIdx.y);
  const float sink = mod_sink<C>(operands, {sequence.index, head});
  float sum = sequence.is_invalid() ? not_a_number() : 0;
  for (int query = threadIdx.x / 4; query < sequence.queries.length; query += kSinkThreads / 4) {
    const int place = sequence.queries.place(query, C.starts);
    const i64 index = operands.lse_index<C>(sequence, head, query);
    const float lse = static_cast<const float*>(operands.lse)[index];
    const bool has_d_lse = operands.d_lse != nullptr && threadIdx.x % 4 == 0;
    float slope = has_d_lse ? static_cast<const float*>(operands.d_lse)[index] : 0;
    for (int col = threadIdx.x % 4 * kRun; col < kSize; col += 4 * kRun) {
      slope -= dot_of_runs<C.element>(
          *reinterpret_cast<const uint4*>(operands.o.row(sequence.slot, head, place) + col),
          *reinterpret_cast<const uint4*>(operands.d_o.row(sequence.slot, head, place) + col));
    }
    if (lse != -infinity()) sum += __expf(at_most(sink - lse, 0)) * slope;
  }
  sum = team_sum<kSinkThreads>(sum, of_warps);
  if (threadIdx.x == 0)
    static_cast<float*>(output.d_sinks)[i64{sequence.index} * C.heads + head] = sum;
}

}  // namespace kernels
