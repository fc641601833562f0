// What norms and RoPE are made of: runs of elements, and sums over the threads that share a row.
#pragma once

#include "templates/common/element.cuh"
#include "templates/ptx/math.cuh"
#include "templates/ptx/warp.cuh"

namespace kernels {

INLINE bool is_aligned(const void* address) { return reinterpret_cast<u64>(address) % 16 == 0; }

// Up to kRun elements at any address, filled up with zeros; or if `Aligned`, all or none of a
// vector. They stay words until they are used, so that nothing waits for one load before the next
// is under way.
template <Element E, bool Aligned = false>
struct Run {
  static constexpr int kBytes = sizeof(Stored<E>);
  using Words = Vector<u32, kRun * kBytes / 4>;

  Words words{};

  static INLINE Run load(const void* base, i64 index, int count) {
    const Stored<E>* const from = static_cast<const Stored<E>*>(base) + index;
    Run run;
    if (count >= kRun && (Aligned || is_aligned(from))) {
      run.words = *reinterpret_cast<const Words*>(from);
    } else if (!Aligned && count > 0) {
      UNROLL
      for (int i = 0; i < kRun * kBytes / 2; ++i) {
        if (2 * i < count * kBytes)
          run.words.at[i / 2] |= u32{reinterpret_cast<const u16*>(from)[i]} << i % 2 * 16;
      }
    }
    return run;
  }

  static INLINE void store(Stored<E>* to, const Accumulator<E> (&values)[kRun], int count) {
    if (Aligned || (count >= kRun && is_aligned(to))) {
      store_rounded<E, kRun>(to, values);
    } else {
      UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (i < count) to[i] = Number<E>::narrow(values[i]);
      }
    }
  }

  INLINE Accumulator<E> operator[](int i) const { return Number<E>::widen(stored(i)); }

  INLINE Stored<E> stored(int i) const {
    if constexpr (kBytes == 2) {
      return static_cast<u16>(words.at[i / 2] >> i % 2 * 16);
    } else if constexpr (kBytes == 4) {
      return __uint_as_float(words.at[i]);
    } else {
      return __hiloint2double(words.at[2 * i + 1], words.at[2 * i]);
    }
  }
};

template <class Real>
INLINE Real inverse_deviation(Real squares, int length, i64 epsilon_bits) {
  return rsqrt(squares * (Real{1} / length) +
               static_cast<Real>(__longlong_as_double(epsilon_bits)));
}

}  // namespace kernels
