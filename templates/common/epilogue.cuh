// The epilogue of the linear operation, which every family applies through visit_output().
#pragma once

#include "templates/common/element.cuh"
#include "templates/ptx/math.cuh"

namespace kernels {

constexpr double kInverseSqrt2 = 0.7071067811865476;

// A 16-bit result hides the last bits of an f32, so those types take the special-function unit's
// approximations: the library functions would cost a sparse tile more than its products do.
template <Element E>
constexpr bool kIsShort = sizeof(Stored<E>) == 2;

template <Element E>
INLINE Accumulator<E> sigmoid(Accumulator<E> z) {
  if constexpr (kIsShort<E>) {
    return fast_reciprocal(1.0f + fast_exp2(z * float(-kLog2E)));
  } else {
    return 1 / (1 + exp(-z));
  }
}

template <Element E>
INLINE Accumulator<E> normal_cdf(Accumulator<E> z) {
  if constexpr (kIsShort<E>) {
    // Abramowitz and Stegun 7.1.26, whose absolute error is at most 1.5e-7.
    const float t = fast_reciprocal(fmaf(fabsf(z), float(0.3275911 * kInverseSqrt2), 1.0f));
    float series = fmaf(t, 0.5f * 1.061405429f, 0.5f * -1.453152027f);
    series = fmaf(t, series, 0.5f * 1.421413741f);
    series = fmaf(t, series, 0.5f * -0.284496736f);
    series = fmaf(t, series, 0.5f * 0.254829592f);
    const float tail = series * t * fast_exp2(z * z * float(-0.5 * kLog2E));
    return z < 0 ? tail : 1.0f - tail;
  } else {
    return Accumulator<E>(0.5) * (1 + erf(z * Accumulator<E>(kInverseSqrt2)));
  }
}

template <Element E, Activation A>
INLINE Accumulator<E> activate(Accumulator<E> z) {
  if constexpr (A == Activation::relu) {
    return z < 0 ? 0 : z;  // keeps a NaN, which fmax would drop
  } else if constexpr (A == Activation::gelu) {
    return z * normal_cdf<E>(z);
  } else if constexpr (A == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 sqrt(2 / pi).
    constexpr double kFactor = 1.5957691216057308;
    return z *
           sigmoid<E>(z * (Accumulator<E>(kFactor) + Accumulator<E>(kFactor * 0.044715) * z * z));
  } else if constexpr (A == Activation::silu) {
    return z * sigmoid<E>(z);
  } else if constexpr (A == Activation::relu2) {
    return z < 0 ? 0 : z * z;
  } else {
    static_assert(A == Activation::none, "this activation has no device code");
    return z;
  }
}

// What a deferred norm makes of a token's statistics.
struct TokenScale {
  float factor = 1;
  float shift = 0;  // of a LayerNorm: the mean, times minus the factor
};

// One output, before it is rounded: activation(z(0)) * z(1) + residual, where z(side) is
// factor * accumulator(side) + shift * bias(sides + side) + bias(side). Only a gate has a side 1,
// and what `Parts` leaves out is neither called nor looked at.
template <Element E, Epilogue Parts, class Getter, class Bias>
INLINE Accumulator<E> visit_output(const TokenScale& scale, Getter accumulator, Bias bias,
                                   Stored<E> residual = {}) {
  const auto z = [&](int side) {
    Accumulator<E> value = accumulator(side);
    if constexpr (Parts.norm != Norm::none) value *= scale.factor;
    if constexpr (Parts.norm == Norm::layer)
      value += scale.shift * Number<E>::widen(bias(Parts.sides() + side));
    if constexpr (Parts.bias) value += Number<E>::widen(bias(side));
    return value;
  };
  Accumulator<E> y = activate<E, Parts.activation>(z(0));
  if constexpr (Parts.gated) y *= z(1);
  if constexpr (Parts.residual) y += Number<E>::widen(residual);
  return y;
}

}  // namespace kernels
