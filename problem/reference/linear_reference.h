#pragma once

#include "problem/ops/linear.h"

namespace maskforge {

struct Activated {
  double value;
  double slope;  // bounds the size of the derivative at z, and everywhere below
};

Activated activation_at(Activation activation, double z);
inline double activate(Activation activation, double z) {
  return activation_at(activation, z).value;
}

// Seeded random operands, contiguous, with the product in f64 and its error bound.
TestCase linear_test_case(const Linear& operation, i64 batch);

// The rest is for the references of experts and of FP8.

// One output of one token, before the epilogue.
struct Sum {
  double total = 0;
  double magnitude = 0;  // at least the sum of the terms' sizes
  i64 terms = 0;
  double bias = 0;
  double slack = 0;  // by which the sum may differ, where a kernel rounds X otherwise
};

struct Bounded {
  double value;
  double tolerance;
};

// The epilogue. Only a gated layer looks at the second side.
Bounded output_of(const LinearParameters& options, const std::array<Sum, 2>& sides,
                  double residual = 0);

// The size of random weights that brings sums to about 1, where the activations bend.
double weight_scale(const Mask& mask);

// The scalars of contiguous operands.
Call contiguous_call(const Linear& operation, i64 batch);

}  // namespace maskforge
