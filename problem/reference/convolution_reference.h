// The pixels of X repeat as the tokens of a linear test case do. So a reference costs the same for
// any images, but for finding which of the distinct pixels lie under each window.
#pragma once

#include "problem/ops/linear.h"

namespace maskforge {

// Of the forward pass, or of dX.
TestCase convolution_test_case(const Linear& operation, i64 batch);

// For each column of W, the sum of what it multiplies over the tokens that have each of the
// distinct gradients. `x` has the distinct pixels.
std::vector<double> pixels_by_gradient(const ConvWindow& window, const Images& images, DType dtype,
                                       const Bytes& x);

}  // namespace maskforge
