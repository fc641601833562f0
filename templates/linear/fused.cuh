// What a norm and RoPE are made of, whether a product's kernel does them or one of their own.
#pragma once

#include "templates/linear/fused_config.cuh"
#include "templates/linear/linear.cuh"
#include "templates/ptx/shared.cuh"

namespace kernels {

struct NormOperands {
  const void* from;
  i64 from_stride;
  void* to;
  i64 to_stride;
  const void* weight;
  const void* bias;
  i64 epsilon_bits;
};

struct RopeOperands {
  const void* cos;
  const void* sin;
  i64 stride;
  const void* q_weight;
  const void* k_weight;
  i64 epsilon_bits;
  const void* slots;
  void* key_cache;
  void* value_cache;
  i64 cache_slots;

  INLINE int slot(i64 token) const {
    return cache_slots > 0 ? static_cast<const int*>(slots)[token] : -1;
  }

  // Where an output of Y goes in the caches, or null.
  template <RopeConfig C>
  INLINE Stored<C.element>* in_cache(int own_slot, int output) const {
    constexpr int kLength = C.key_heads * C.head_size;
    const int key = output - C.heads * C.head_size;
    if (key < 0 || own_slot < 0 || own_slot >= cache_slots) return nullptr;
    return static_cast<Stored<C.element>*>(key < kLength ? key_cache : value_cache) +
           i64{own_slot} * kLength + (key < kLength ? key : key - kLength);
  }

  // The values i and i + half of a head. A slot past the end gives NaN.
  template <class Real>
  INLINE void rotate(Real (&y)[2], const Real (&cosines)[2], const Real (&sines)[2],
                     int own_slot) const {
    const Real low = y[0] * cosines[0] - y[1] * sines[0];
    const Real high = y[1] * cosines[1] + y[0] * sines[1];
    y[0] = own_slot < cache_slots ? low : not_a_number();
    y[1] = own_slot < cache_slots ? high : not_a_number();
  }
};

struct FusedOperands {
  NormOperands norm;
  RopeOperands rope;
};

INLINE bool is_aligned(const void* address) { return reinterpret_cast<u64>(address) % 16 == 0; }

// Up to kRun elements at any address, filled up with zeros. They stay words until they are used, so
// that nothing waits for one load before the next is under way.
template <Element E>
struct Run {
  static constexpr int kBytes = sizeof(Stored<E>);
  using Words = Vector<u32, kRun * kBytes / 4>;

  Words words{};

  static INLINE Run load(const void* base, i64 index, int count) {
    const Stored<E>* const from = static_cast<const Stored<E>*>(base) + index;
    Run run;
    if (count >= kRun && is_aligned(from)) {
      run.words = *reinterpret_cast<const Words*>(from);
    } else if (count > 0) {
      UNROLL
      for (int i = 0; i < kRun * kBytes / 2; ++i) {
        if (2 * i < count * kBytes)
          run.words.at[i / 2] |= u32{reinterpret_cast<const u16*>(from)[i]} << i % 2 * 16;
      }
    }
    return run;
  }

  static INLINE void store(Stored<E>* to, const Accumulator<E> (&values)[kRun], int count) {
    if (count >= kRun && is_aligned(to)) return store_rounded<E, kRun>(to, values);
    UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (i < count) to[i] = Number<E>::narrow(values[i]);
    }
  }

  INLINE Accumulator<E> operator[](int i) const {
    if constexpr (kBytes == 2) {
      return Number<E>::widen(static_cast<u16>(words.at[i / 2] >> i % 2 * 16));
    } else if constexpr (kBytes == 4) {
      return __uint_as_float(words.at[i]);
    } else {
      return __hiloint2double(words.at[2 * i + 1], words.at[2 * i]);
    }
  }
};

// Over so many neighbouring threads, in a fixed order. More than a warp must be the whole CTA, and
// meet in `sums`.
template <int Threads, class Real>
INLINE Real team_sum(Real value, Real* sums = nullptr) {
  UNROLL
  for (int bit = 1; bit < const_min(Threads, kWarpSize); bit *= 2)
    value += __shfl_xor_sync(kAllLanes, value, bit);
  if constexpr (Threads > kWarpSize) {
    if (lane_id() == 0) sums[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = sums[0];
    UNROLL
    for (int warp = 1; warp < Threads / kWarpSize; ++warp) value += sums[warp];
  }
  return value;
}

template <class Real>
INLINE Real inverse_deviation(Real squares, int length, i64 epsilon_bits) {
  return rsqrt(squares * (Real{1} / length) +
               static_cast<Real>(__longlong_as_double(epsilon_bits)));
}

// A thread's part in the norm of a token. Construct it before waiting for the kernel ahead.
template <NormConfig C>
class TokenNorm {
 public:
  using Real = Accumulator<C.element>;
  struct Row {
    Run<C.element> runs[C.runs()];
  };

  INLINE explicit TokenNorm(const NormOperands& operands)
      : operands_(operands), weight_(load(operands.weight, 0)) {
    if constexpr (kCentres) bias_ = load(operands.bias, 0);
  }

  INLINE Row load(i64 token) const { return load(operands_.from, token * operands_.from_stride); }

  // All of the team calls this. store(first, values, count) gets the results, and `sums` is
  // C.sums_bytes() of shared memory that nothing else uses.
  template <class Store>
  INLINE void apply(const Row& x, void* sums, Store store) const {
    const auto total = [&](int number, auto term) {
      Real own = 0;
      UNROLL
      for (int run = 0; run < C.runs(); ++run) {
        UNROLL
        for (int i = 0; i < kRun; ++i)
          own += !kCentres || i < count(run) ? term(x.runs[run][i]) : 0;
      }
      return team_sum<C.team>(own, static_cast<Real*>(sums) + number * C.team / kWarpSize);
    };
    Real mean = 0;
    if constexpr (kCentres)
      mean = total(0, [](Real value) { return value; }) * (Real{1} / C.length);
    const Real scale =
        inverse_deviation(total(1, [&](Real value) { return (value - mean) * (value - mean); }),
                          C.length, operands_.epsilon_bits);
    UNROLL
    for (int run = 0; run < C.runs(); ++run) {
      Real y[kRun];
      UNROLL
      for (int i = 0; i < kRun; ++i) {
        y[i] = (x.runs[run][i] - mean) * scale * weight_.runs[run][i];
        if constexpr (kCentres) y[i] += bias_.runs[run][i];
      }
      if (count(run) > 0) store(first(run), y, count(run));
    }
  }

  INLINE void store(i64 token, int index, const Real (&values)[kRun], int present) const {
    Run<C.element>::store(
        static_cast<Stored<C.element>*>(operands_.to) + token * operands_.to_stride + index, values,
        present);
  }

 private:
  static constexpr bool kCentres = C.kind == Norm::layer;

  static INLINE int first(int run) { return (run * C.team + threadIdx.x % C.team) * kRun; }
  static INLINE int count(int run) {
    return (run + 1) * C.team * kRun <= C.length ? kRun : C.length - first(run);
  }

  static INLINE Row load(const void* base, i64 index) {
    Row row;
    UNROLL
    for (int run = 0; run < C.runs(); ++run)
      row.runs[run] = Run<C.element>::load(base, index + first(run), count(run));
    return row;
  }

  const NormOperands& operands_;
  const Row weight_;
  Row bias_;
};

}  // namespace kernels
