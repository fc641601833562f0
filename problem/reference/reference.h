// What the operations' references share: inputs, threads, and the bound on a sum's error.
#pragma once

#include <functional>

#include "base/random.h"

namespace maskforge {

// Tokens repeat with this period. It is prime, so a kernel that mixes up tokens, which it would do
// by some multiple of a tile, still meets different values.
constexpr i64 kDistinctTokens = 31;
// The tokens of dY repeat with another prime than those of X, so that a kernel which pairs the
// wrong tokens, or misses some, gets other sums.
constexpr i64 kDistinctGradients = 29;

// Calls work(begin, end) for shares of `count` items, on several cores if `cost` is worth it.
void share_out(i64 count, i64 cost, const std::function<void(i64, i64)>& work);

// Uniform between -scale and scale.
Bytes random_elements(DType dtype, i64 count, double scale, Random& seeds);

// The relative size of a unit in the last place of the type's accumulators.
double last_place(DType dtype);

// A sum of products, to which something may be added before it is rounded to `result`.
struct SumOfProducts {
  DType result;
  bool tf32;
  i64 terms;
  double magnitude;  // at least the sum of the terms' sizes
  double addend;
};

// How far a kernel's accumulator may be from the true sum, with its addend.
double accumulator_error(const SumOfProducts& sum);

// How far a kernel's result may be from the true one. `slope` bounds that of the activation between
// the sum and the result.
double error_bound(const SumOfProducts& sum, double result, double slope = 1);

}  // namespace maskforge
