// Conversions of e4m3, for sm_89 and later.
#pragma once

#include "templates/common/element.cuh"

namespace kernels {

constexpr float kLargestFp8 = 448;

// CUDA 12.0 has the two instructions only for sm_90.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0 && __CUDA_ARCH__ < 900

INLINE u32 fp8_pair_as_f16(u16 bytes) {
  const auto convert = [](u32 byte) -> u32 {
    using Half = Number<Element::f16>;
    if ((byte & 0x7f) == 0x7f) return 0x7fff;
    // The exponents' biases differ by 8.
    return Half::narrow(256 * Half::widen((byte & 0x80) << 8 | (byte & 0x7f) << 7));
  };
  return convert(bytes & 0xff) | convert(bytes >> 8) << 16;
}

INLINE u16 narrow_to_fp8(float low, float high) {
  const auto convert = [](float value) -> u32 {
    if (value != value) return 0x7f;
    const float size = fminf(fabsf(value), kLargestFp8);
    const u32 bits = __float_as_uint(size);
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    const u32 sign = __float_as_uint(value) >> 31 << 7;
    return sign | (size < 0x1p-6f ? __float2uint_rn(size * 0x1p9f) : normal);
  };
  return convert(low) | convert(high) << 8;
}

#else

// Exact.
INLINE u32 fp8_pair_as_f16(u16 bytes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

// Saturates, and keeps a NaN.
INLINE u16 narrow_to_fp8(float low, float high) {
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return bytes;
}

#endif

INLINE float widen_fp8(u8 byte) {
  return Number<Element::f16>::widen(static_cast<u16>(fp8_pair_as_f16(byte)));
}

// Of values of which this is the largest size. Its reciprocal is finite.
INLINE float fp8_scale(float largest) {
  return largest == 0 ? 1 : fmaxf(largest * (1 / kLargestFp8), 0x1p-126f);
}

}  // namespace kernels
