// Conversions of e4m3, for sm_89 and later.
#pragma once

#include "templates/element.cuh"

namespace kernels {

constexpr float kLargestFp8 = 448;

// Exact.
INLINE u32 fp8_pair_as_f16(u16 bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

INLINE float widen_fp8(u8 byte) {
  return Number<Element::f16>::widen(static_cast<u16>(fp8_pair_as_f16(byte)));
}

// Saturates, and keeps a NaN.
INLINE u16 narrow_to_fp8(float low, float high) {
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return bytes;
}

// Of values of which this is the largest size. Its reciprocal is finite.
INLINE float fp8_scale(float largest) {
  return largest == 0 ? 1 : fmaxf(largest * (1 / kLargestFp8), 0x1p-126f);
}

}  // namespace kernels
