#include "problem/reference/attention_bounds.h"

#include <cmath>

#include "base/dtype.h"

namespace maskforge {

// An exponential's argument has the error of a product of rows, and is rounded a few times at the
// size of the log-sum-exp, which exceeds the largest score by less than 20.
AttentionBounds::AttentionBounds(const AttentionParameters& options, double scale)
    : scale_(scale),
      last_place_(2 * unit_roundoff(lse_dtype(options.dtype))),
      roundoff_(unit_roundoff(options.dtype)),
      underflow_(underflow_error(options.dtype)),
      dot_error_(dot_error(options.size_of_values())),
      weight_error_(scale * dot_error(options.head_size) +
                    2 * last_place_ * (scale * options.head_size + 20)) {}

AttentionBounds AttentionBounds::with_mod(double error, double gain) const {
  AttentionBounds wider = *this;
  wider.gain_ = std::max(gain, 1.0);
  wider.weight_error_ = weight_error_ * wider.gain_ + 2 * error;
  return wider;
}

// Roundings to nearest grow like sqrt(n). Tensor cores truncate, once for every 16 terms.
double AttentionBounds::sum_error(i64 terms) const {
  const auto count = static_cast<double>(terms);
  return (std::sqrt(count) + count / 16 + 8) * last_place_;
}

double AttentionBounds::dot_error(int size) const { return sum_error(size) * size; }

double AttentionBounds::rounded(double error, double result) const {
  return error + roundoff_ * (std::abs(result) + error) + underflow_;
}

double AttentionBounds::of_lse(i64 keys) const { return weight_error_ + sum_error(keys); }

// The weights and their sum both err.
double AttentionBounds::of_mean(const Weights& weights, double result) const {
  if (weights.terms == 0) return 0;
  const double relative = 2 * (weight_error_ + sum_error(weights.terms)) + roundoff_;
  return rounded(relative * weights.mass + underflow_ * static_cast<double>(weights.terms), result);
}

// dS = P (dO V - dO O) may come from a rounded P, and may be rounded before or after it is scaled.
double AttentionBounds::of_gradient(const Weights& weights, double result) const {
  if (weights.terms == 0) return 0;
  const double relative = weight_error_ + sum_error(weights.terms) + 2 * roundoff_;
  const double lost = underflow_ * static_cast<double>(weights.terms) * std::max(1.0, scale_);
  return rounded(
      scale_ * gain_ * (relative * weights.magnitude + 2 * dot_error_ * weights.mass) + 2 * lost,
      result);
}

}  // namespace maskforge
