// RoPE and the write to the caches, in place on Y, behind a product that does not do them itself.
#pragma once

#include "templates/linear/linear.cuh"

namespace kernels {

template <LinearConfig C>
INLINE void rope(const LinearOperands& operands) {
  using Share = HeadShare<C.element, C.rope, false>;
  const i64 token = token_tile();
  const int head = (blockIdx.x * blockDim.x + threadIdx.x) / C.rope.team();
  const bool is_present = token < operands.batch && head < C.rope.all_heads() &&
                          (Share::rotates(head) || operands.rope.cache_slots > 0);
  Stored<C.element>* const y = static_cast<Stored<C.element>*>(operands.y) +
                               token * operands.y_stride + head * C.rope.head_size;
  let_next_kernel_start();
  const auto weights = Share::load_weights(operands.rope, head);
  wait_for_previous_kernel();
  const auto z = Share::load(y, 0, is_present);
  Share(operands.rope, token, head, is_present)
      .finish(
          operands.rope, head, weights, [&](int half, int i) { return z.of[half][i]; },
          [&](int half, const auto& values) {
            if (is_present && Share::rotates(head)) Share::write(y + Share::first(half), values);
          });
}

}  // namespace kernels
