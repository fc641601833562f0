#include "generator/cpu/ir/math.h"

#include <cmath>
#include <numbers>

namespace maskforge::cpu {
namespace {

using Real = long double;

struct Precision {
  Scalar bits;
  int mantissa_bits;
  int exponent_bias;
  int exp_terms;
  int tail_terms;
};

Precision precision_of(const Value& value) {
  return value.type().scalar == Scalar::f32 ? Precision{Scalar::i32, 23, 127, 7, 10}
                                            : Precision{Scalar::i64, 52, 1023, 12, 23};
}

// The polynomial that equals `function` at the Chebyshev nodes of [-reach, reach], evaluated at x.
Value approximate(Real (*function)(Real), Real reach, int terms, const Value& x) {
  std::vector<Real> nodes;
  std::vector<Real> factors;
  for (int i = 0; i < terms; ++i) {
    nodes.push_back(reach * std::cos(std::numbers::pi_v<Real> * (i + 0.5L) / terms));
    factors.push_back(function(nodes.back()));
  }
  // Newton's divided differences, and from them the factors of the powers.
  for (int order = 1; order < terms; ++order) {
    for (int i = terms - 1; i >= order; --i) {
      factors[i] = (factors[i] - factors[i - 1]) / (nodes[i] - nodes[i - order]);
    }
  }
  for (int node = terms - 2; node >= 0; --node) {
    for (int i = node; i < terms - 1; ++i) factors[i] -= nodes[node] * factors[i + 1];
  }
  Value sum = static_cast<double>(factors.back());
  for (int i = terms - 2; i >= 0; --i) sum = multiply_add(sum, x, static_cast<double>(factors[i]));
  return sum;
}

Value magnitude(const Value& x) { return max(x, 0.0 - x); }

Value sigmoid(const Value& x) {
  const Value small = exp_of_negative(0.0 - magnitude(x));
  return select(less(x, 0), small, 1) / (small + 1);
}

// The normal distribution's tail beyond a is exp(-a^2 / 2) t g(t - 1/2), with t = kBend / (kBend +
// a), and g is smooth on all of [-1/2, 1/2].
constexpr double kBend = 5;

Real smooth_part_of_tail(Real centred) {
  const Real t = centred + 0.5L;
  const Real a = kBend / t - kBend;
  // Far out the exponential would overflow, and Laplace's continued fraction converges at once.
  if (a > 20) {
    Real fraction = a;
    for (int depth = 20; depth > 0; --depth) fraction = a + depth / fraction;
    return std::numbers::inv_sqrtpi_v<Real> / std::numbers::sqrt2_v<Real> / fraction / t;
  }
  return std::erfc(a / std::numbers::sqrt2_v<Real>) / 2 * std::exp(a * a / 2) / t;
}

Value normal_cdf(const Value& z) {
  const Value t = kBend / (magnitude(z) + kBend);
  const Value tail = exp_of_negative(z * z * -0.5) * t *
                     approximate(smooth_part_of_tail, 0.5, precision_of(z).tail_terms, t - 0.5);
  return select(less(z, 0), tail, 1 - tail);
}

}  // namespace

// exp(x) = 2^n exp(r), with n the whole number nearest to x / ln 2.
Value exp_of_negative(const Value& x) {
  using std::numbers::ln2;
  const Precision precision = precision_of(x);
  // Adding this leaves n, with the exponent's bias, in the low bits of the sum.
  const double shifter = std::ldexp(1.5, precision.mantissa_bits) + precision.exponent_bias;
  const Value shifted = multiply_add(x, std::numbers::log2e, shifter);
  const Value n = shifted - shifter;
  // ln 2 in two parts, of which the first is so short that its product with n is exact.
  constexpr double kHigh = 355.0 / 512;
  constexpr auto kLow = static_cast<double>(std::numbers::ln2_v<Real> - kHigh);
  const Value r = multiply_add(n, -kLow, multiply_add(n, -kHigh, x));
  const Value power = cast("bitcast", shifted, precision.bits) << precision.mantissa_bits;
  const Value result =
      approximate([](Real at) { return std::exp(at); }, ln2 / 2, precision.exp_terms, r) *
      cast("bitcast", power, x.type().scalar);
  return select(less(x, (2 - precision.exponent_bias) * ln2), 0, result);
}

// With x = 2^n m and m in [1, 2), ln m = 2 atanh z for z = (m - 1) / (m + 1), which is below 1/3.
Value log_of_positive(const Value& x) {
  constexpr double kMiddle = 1.0 / 18;  // of the range of z^2
  const Precision precision = precision_of(x);
  const Value bits = cast("bitcast", x, precision.bits);
  const Value n = (bits >> precision.mantissa_bits) - precision.exponent_bias;
  const Value m = cast("bitcast", bits - (n << precision.mantissa_bits), x.type().scalar);
  const Value z = (m - 1) / (m + 1);
  const auto ratio = [](Real centred) {
    const Real root = std::sqrt(centred + kMiddle);
    return 2 * std::atanh(root) / root;
  };
  const Value of_m = z * approximate(ratio, kMiddle, precision.exp_terms, z * z - kMiddle);
  return select(equal(x, x),
                multiply_add(cast("sitofp", n, x.type().scalar), std::numbers::ln2, of_m), x);
}

Value square_root(const Value& x) {
  const Type type = x.type();
  const std::string name =
      fmt::format("{} @llvm.sqrt.v{}f{}", type.text(), type.lanes, 8 * size_of(type.scalar));
  x.function()->declare(fmt::format("declare {}({})", name, type.text()));
  return x.function()->emit(type, {"call ", name, "(", x.typed_text(), ")"});
}

Value activate(Activation activation, const Value& z) {
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  constexpr double kTanhFactor = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  switch (activation) {
    case Activation::relu:
      return select(less(z, 0), 0, z);
    case Activation::gelu:
      return z * normal_cdf(z);
    case Activation::gelu_tanh:
      return z * sigmoid(z * multiply_add(z * z, kTanhFactor * 0.044715, kTanhFactor));
    case Activation::silu:
      return z * sigmoid(z);
    case Activation::relu2:
      return select(less(z, 0), 0, z * z);
    case Activation::none:
      return z;
  }
  fail("{} is no activation", static_cast<int>(activation));
}

}  // namespace maskforge::cpu
