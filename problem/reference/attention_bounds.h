// How far the results of an attention kernel may be from the true ones, where no element of Q, K, V
// or dO exceeds 1 in size.
//
// A kernel accumulates in f32 (f64 for f64), has an approximate exponential, and rounds the weights
// P and their gradients dS to the operands' type before it multiplies by them. In the backward
// pass, the true results are those for the O that it is given.
#pragma once

#include "problem/ops/attention.h"

namespace maskforge {

class AttentionBounds {
 public:
  AttentionBounds(const AttentionParameters& options, double scale);

  // Under a mod whose scores err by so much, and whose slopes are at most `gain` in size. The
  // magnitude of weights is then without the slopes.
  AttentionBounds with_mod(double error, double gain) const;

  // The weights that go into one row of a result.
  struct Weights {
    i64 terms = 0;
    double mass = 0;       // the sum of P
    double magnitude = 0;  // at least the sum of |dS|
  };

  double of_lse(i64 keys) const;
  double of_mean(const Weights& weights, double result) const;      // O and dV
  double of_gradient(const Weights& weights, double result) const;  // dQ and dK

 private:
  double sum_error(i64 terms) const;
  double dot_error(int size) const;
  double rounded(double error, double result) const;

  double scale_;
  double last_place_;  // of the accumulators
  double roundoff_;    // of the operands' type
  double underflow_;
  double dot_error_;     // of a product of dO with V or O
  double weight_error_;  // relative, of an exponential
  double gain_ = 1;
};

// The type of the accumulators, and of the log-sum-exp.
constexpr DType lse_dtype(DType dtype) { return dtype == DType::f64 ? dtype : DType::f32; }

}  // namespace maskforge
