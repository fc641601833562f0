// The warp-level tensor-core product of sm_80 and later.
#pragma once

#include "templates/common/element.cuh"

namespace kernels {

#define MMA_32_BYTES(k, type)                                                \
  asm("mma.sync.aligned.m16n8" k ".row.col.f32." type "." type               \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d[16 x 8] += a[16 x k] b[k x 8], over 32 bytes of k. Counted in bytes, the fragments are alike in
// all types. Of an f32, only the bits of a tf32 are read.
template <Element E>
INLINE void mma_16x8(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (E == Element::f16) {
    MMA_32_BYTES("k16", "f16");
  } else if constexpr (E == Element::bf16) {
    MMA_32_BYTES("k16", "bf16");
  } else {
    MMA_32_BYTES("k8", "tf32");
  }
}

#define MMA_16_BYTES(type)                                       \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type      \
      ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])           \
      : "r"(a0), "r"(a1), "r"(b))

// The same over 16 bytes of k, for the 16-bit types.
template <Element E>
INLINE void mma_16x8(float (&d)[4], u32 a0, u32 a1, u32 b) {
  if constexpr (E == Element::f16) {
    MMA_16_BYTES("f16");
  } else {
    MMA_16_BYTES("bf16");
  }
}

}  // namespace kernels
