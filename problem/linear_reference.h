#pragma once

#include "problem/linear.h"

namespace maskforge {

double activate(Activation activation, double z);

// Seeded random operands, contiguous, with the product in f64 and its error bound.
TestCase linear_test_case(const Mask& mask, const LinearParameters& options, i64 batch);

}  // namespace maskforge
