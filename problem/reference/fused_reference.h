// The norms and RoPE of a linear layer's test case. Each adds its operands to the test.
#pragma once

#include "base/random.h"
#include "problem/reference/linear_reference.h"

namespace maskforge {

// Returns the normalized X of the distinct tokens, before it is rounded.
std::vector<Bounded> add_norm_of_x(const Linear& operation, Random& random, TestCase& test);

// A deferred norm's X, and what its statistics come to, for the distinct tokens.
struct DeferredNorm {
  struct Token {
    double factor;
    double mean;
    double mean_error;  // by which a kernel's may differ
  };

  std::vector<double> x;
  std::vector<double> weight;
  std::vector<Token> tokens;
  double error;  // of a kernel's factor, relative

  // `weights` is the product of the sum's row of W with the norm's weight.
  void apply(i64 token, double weights, Sum& sum) const;
};
DeferredNorm add_deferred_norm(const Linear& operation, Random& random, TestCase& test);

void add_next_norm(const Linear& operation, Random& random, const TestOutput& y, TestCase& test);

// These two take Y as the product leaves it, and change it in place.
void add_norm_of_y(const Linear& operation, Random& random, TestOutput& y, TestCase& test);
void add_rope(const Linear& operation, Random& random, TestOutput& y, TestCase& test);

}  // namespace maskforge
