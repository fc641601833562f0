// Storage types and their conversions. NVRTC has no CUDA headers, so the 16-bit types are ours.
#pragma once

#include "templates/common/config.cuh"

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

namespace kernels {

using u8 = unsigned char;

constexpr u32 kAllLanes = 0xffffffffU;

INLINE int lane_id() { return threadIdx.x % kWarpSize; }

// Besides broadcasting, this tells the compiler that branches on the result do not diverge.
INLINE u32 from_lane(u32 value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

template <Element E>
struct Number;

template <>
struct Number<Element::f16> {
  using Stored = u16;
  using Accumulator = float;
  static INLINE float widen(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static INLINE u16 narrow(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
  static INLINE u32 narrow_pair(float low, float high) {
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  }
};

template <>
struct Number<Element::bf16> {
  using Stored = u16;
  using Accumulator = float;
  static INLINE float widen(u16 bits) { return __uint_as_float(u32{bits} << 16); }
  static INLINE u16 narrow(float value) {
#if __CUDA_ARCH__ >= 800
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
  static INLINE u32 narrow_pair(float low, float high) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  }
};

template <class T>
struct NativeNumber {
  using Stored = T;
  using Accumulator = T;
  static INLINE T widen(T value) { return value; }
  static INLINE T narrow(T value) { return value; }
};
template <>
struct Number<Element::f32> : NativeNumber<float> {};
template <>
struct Number<Element::f64> : NativeNumber<double> {};

template <Element E>
using Stored = typename Number<E>::Stored;
template <Element E>
using Accumulator = typename Number<E>::Accumulator;

// Neighbouring elements that move in one instruction.
template <class T, int Size>
struct alignas(const_min(16, sizeof(T) * Size)) Vector {
  T at[Size];
};

template <Element E, int Size>
INLINE Vector<Stored<E>, Size> load_vector(const void* base, i64 index) {
  return *reinterpret_cast<const Vector<Stored<E>, Size>*>(static_cast<const Stored<E>*>(base) +
                                                           index);
}

template <Element E, int Size>
INLINE void store_rounded(Stored<E>* to, const Accumulator<E>* acc) {
  if constexpr (sizeof(Stored<E>) == 2 && Size > 1 && __CUDA_ARCH__ >= 800) {
    Vector<u32, Size / 2> pairs;
    UNROLL
    for (int i = 0; i < Size; i += 2) pairs.at[i / 2] = Number<E>::narrow_pair(acc[i], acc[i + 1]);
    *reinterpret_cast<decltype(pairs)*>(to) = pairs;
  } else {
    Vector<Stored<E>, Size> values;
    UNROLL
    for (int i = 0; i < Size; ++i) values.at[i] = Number<E>::narrow(acc[i]);
    *reinterpret_cast<decltype(values)*>(to) = values;
  }
}

}  // namespace kernels
