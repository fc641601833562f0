// The norms and RoPE of a linear layer's test case. Each adds its operands to the test.
#pragma once

#include "base/random.h"
#include "problem/reference/linear_reference.h"

namespace maskforge {

// Returns the normalized X of the distinct tokens, before it is rounded.
std::vector<Bounded> add_norm_of_x(const Linear& operation, Random& random, TestCase& test);

// These two take Y as the product leaves it, and change it in place.
void add_norm_of_y(const Linear& operation, Random& random, TestOutput& y, TestCase& test);
void add_rope(const Linear& operation, Random& random, TestOutput& y, TestCase& test);

}  // namespace maskforge
