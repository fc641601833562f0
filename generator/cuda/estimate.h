// What the estimates of the linear families share. Their plain numbers count an SM's clocks, and
// are fitted together to the times of random problems on an H200; see docs/tuning.md.
#pragma once

#include <algorithm>

#include "generator/cuda/rates.h"
#include "maskforge/mask.h"
#include "problem/target.h"
#include "templates/common/config.cuh"

namespace maskforge::rates {

// Limits that overlap: not at all at the power 1, and perfectly at a high one.
template <class... Limits>
double overlapped_at(double power, Limits... limits) {
  return std::pow((std::pow(limits, power) + ...), 1 / power);
}

// A last wave that is only part full also costs `idle_share` of what it lacks.
inline double in_waves(double waves, double idle_share) {
  return std::max(1.0, std::lerp(waves, std::ceil(waves), idle_share));
}

// A cluster lies within one GPC, so those of more than two CTAs reach only so many of 132 SMs.
inline i64 reached_processors(i64 processors, int cluster) {
  const int reached = cluster <= 2 ? 132 : cluster == 3 ? 117 : cluster == 6 ? 102 : 120;
  return processors * reached / 132;
}

// To send all SMs so many bytes. W is faster where `group_m` neighbours read the same.
inline double l2_clocks(const Target& target, double x_bytes, double w_bytes, int group_m = 1) {
  return (0.015 * x_bytes + (0.01 + 0.011 / group_m) * w_bytes) / target.processors;
}

// An SM's, for one output.
inline double activation_clocks(Activation activation) {
  using enum Activation;
  return activation == gelu ? 0.18 : activation == gelu_tanh || activation == silu ? 0.125 : 0;
}

// A family's, for one output.
struct EpilogueCosts {
  double activation = 0;  // times activation_clocks()
  double bias = 0;
  double residual = 0;

  double of(const kernels::Epilogue& parts) const {
    return activation * activation_clocks(parts.activation) + (parts.bias ? bias : 0) +
           (parts.residual ? residual : 0);
  }
};

// For a family that loads the addends only after its products.
inline double addends_wait_clocks(const kernels::Epilogue& parts) {
  return parts.residual ? 1050 : parts.bias ? 600 : 0;
}

// Without addends, an empty row gets zeros.
inline bool has_addends(const kernels::Epilogue& parts) { return parts.bias || parts.residual; }

struct Clocks {
  double serial = 0;  // the launch, the first loads and the last stores, which nothing hides
  double busy = 0;    // of the SM with the most work
  double l2 = 0;
};

// `memory_us` is at kMemoryBytesPerUs, which memory exceeds while nothing else holds it up.
inline double estimate_us(const Clocks& clocks, double memory_us) {
  const double memory = 0.74 * memory_us * kClocksPerUs;
  const double ramp_us = 0.16 * std::min(memory_us, 2.0);  // the first loads queue up
  return ramp_us +
         (clocks.serial + overlapped_at(2.5, clocks.busy, clocks.l2, memory)) / kClocksPerUs;
}

}  // namespace maskforge::rates

namespace maskforge {

// In blocks.
inline i64 longest_row_of(const Mask& mask) {
  i64 longest = 0;
  for (i64 row = 0; row < mask.grid().rows; ++row)
    longest = std::max(longest, std::ssize(mask.columns(row)));
  return longest;
}

}  // namespace maskforge
