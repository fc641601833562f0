// The warp-level tensor-core product of sm_80 and later.
#pragma once

#include "templates/element.cuh"

namespace kernels {

#define MMA_16X8X16(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d[16 x 8] += a[16 x 16] b[16 x 8]
template <Element E>
INLINE void mma_16x8x16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (E == Element::f16) {
    MMA_16X8X16("f16");
  } else {
    MMA_16X8X16("bf16");
  }
}

}  // namespace kernels
