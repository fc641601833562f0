// The packed tokens that no job reaches. Those in no sequence get the outputs of a query without
// keys, and those past the most that a sequence may have get NaN.
#pragma once

#include "templates/attention/operands.cuh"

namespace kernels {

template <AttentionConfig C>
INLINE void fill_token(const AttentionOperands& operands, int token, bool is_invalid) {
  constexpr u32 kNanPair = 0x7fff7fff;  // in f16 and in bf16
#pragma unroll 1
  for (int head = 0; head < C.own_heads(); ++head) {
    UNROLL
    for (int output = 0; output < C.outputs(); ++output) {
      auto* const row =
          reinterpret_cast<u32*>(output_tensor<C>(operands, output).row(0, head, token));
      UNROLL
      for (int i = 0; i < C.width() / 2; i += kWarpSize) {
        if constexpr (C.is_ragged()) {
          if (i + lane_id() >= output_size<C>(output) / 2) continue;
        }
        row[i + lane_id()] = is_invalid ? kNanPair : 0;
      }
    }
    if (C.role == Role::output && operands.lse != nullptr && lane_id() == 0) {
      static_cast<float*>(operands.lse)[head * operands.query_tokens + token] =
          is_invalid ? not_a_number() : -infinity();
    }
  }
}

// `Warps` warps of each CTA call this, and those of the first CTAs share the work.
template <AttentionConfig C, int Warps>
INLINE void fill_unreached(const AttentionOperands& operands, u32 warp) {
  constexpr u32 kCtas = 128;
  if (operands.packed == 0 || cta_number() >= kCtas) return;
  const u32 first = cta_number() * Warps + warp;
  const u32 step = min(gridDim.x * gridDim.y, kCtas) * Warps;
  const Lengths own = operands.lengths(C.owns_keys());
  const u32 before = own.offset(0);
  const u32 after = own.tokens - own.offset(own.sequences);
#pragma unroll 1
  for (u32 i = first; i < before + after; i += step)
    fill_token<C>(operands, i < before ? i : own.tokens - 1 - (i - before), false);
#pragma unroll 1
  for (u32 sequence = first; sequence < own.sequences; sequence += step) {
    const u32 end = own.offset(sequence + 1);
#pragma unroll 1
    for (u32 token = u32(own.offset(sequence)) + own.longest; token < end; ++token)
      fill_token<C>(operands, token, true);
  }
}

}  // namespace kernels
