// RoPE and the write to the caches, in place on Y, behind a product that does not do them itself.
#pragma once

#include "templates/linear/fused.cuh"

namespace kernels {

template <RopeConfig C>
INLINE void rope(const LinearOperands& operands, const FusedOperands& fused) {
  using Real = Accumulator<C.element>;
  using Values = Run<C.element>;
  const RopeOperands& own = fused.rope;
  const i64 token = token_tile();
  const int head = (blockIdx.x * C.kThreads + threadIdx.x) / C.team();
  const int first = threadIdx.x % C.team() * kRun;
  const bool rotates = head < C.heads + C.key_heads;
  // Idle lanes stay, for the shuffles.
  const int count =
      token < operands.batch && head < C.all_heads() && (rotates || own.cache_slots > 0)
          ? C.half() - first
          : 0;
  const auto load_halves = [&](Values(&to)[2], const void* base, i64 index, int present) {
    UNROLL
    for (int half = 0; half < 2; ++half)
      to[half] = Values::load(base, index + half * C.half() + first, present);
  };

  let_next_kernel_start();
  Values weights[2], z[2], cosines[2], sines[2];
  if constexpr (C.qk_norm)
    load_halves(weights, head < C.heads ? own.q_weight : own.k_weight, 0, count);
  wait_for_previous_kernel();
  load_halves(z, operands.y, token * operands.y_stride + head * C.head_size, count);
  load_halves(cosines, own.cos, token * own.stride, rotates ? count : 0);
  load_halves(sines, own.sin, token * own.stride, rotates ? count : 0);
  const int slot = count > 0 ? own.slot(token) : -1;

  [[maybe_unused]] Real scale = 1;
  if constexpr (C.qk_norm) {
    Real squares = 0;
    UNROLL
    for (int i = 0; i < kRun; ++i) squares += z[0][i] * z[0][i] + z[1][i] * z[1][i];
    scale = inverse_deviation(team_sum<C.team()>(squares), C.head_size, own.epsilon_bits);
  }
  if (count <= 0) return;
  Real y[2][kRun];
  UNROLL
  for (int i = 0; i < kRun; ++i) {
    Real pair[2] = {z[0][i], z[1][i]};
    if (rotates) {
      if constexpr (C.qk_norm) {
        pair[0] *= scale * weights[0][i];
        pair[1] *= scale * weights[1][i];
      }
      own.rotate<Real>(pair, {cosines[0][i], cosines[1][i]}, {sines[0][i], sines[1][i]}, slot);
    }
    y[0][i] = pair[0];
    y[1][i] = pair[1];
  }
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const int output = head * C.head_size + half * C.half() + first;
    if (rotates)
      Values::store(
          static_cast<Stored<C.element>*>(operands.y) + token * operands.y_stride + output, y[half],
          count);
    if (auto* const cached = own.in_cache<C>(slot, output)) Values::store(cached, y[half], count);
  }
}

}  // namespace kernels
