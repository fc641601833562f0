#include "problem/linear_reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "problem/dtype.h"
#include "problem/mask_ops.h"
#include "problem/reference.h"

namespace maskforge {
namespace {

// One output of every distinct token, before the epilogue.
struct Sums {
  std::vector<double> totals;
  double magnitude = 0;  // bounds the sum of the terms' sizes, since |x| <= 1
  i64 terms = 0;
};

Sums sum_row(const Mask& mask, i64 row, DType dtype, const Bytes& values,
             const std::vector<double>& x_by_column, i64 tokens) {
  const Shape block = mask.block();
  Sums sums{std::vector<double>(tokens)};
  i64 index = mask.row_start()[row / block.rows];
  for (const i64 block_col : mask.columns(row / block.rows)) {
    const i64 first = (index++ * block.rows + row % block.rows) * block.cols;
    const i64 width = std::min(block.cols, mask.shape().cols - block_col * block.cols);
    for (i64 j = 0; j < width; ++j) {
      const double w = load_element(dtype, values.data(), first + j);
      const double* const x = &x_by_column[(block_col * block.cols + j) * tokens];
      for (i64 token = 0; token < tokens; ++token) sums.totals[token] += w * x[token];
      sums.magnitude += std::abs(w);
    }
    sums.terms += width;
  }
  return sums;
}

}  // namespace

double activate(Activation activation, double z) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::relu:
      return z < 0 ? 0 : z;
    case Activation::gelu:
      return z / 2 * std::erfc(-z / std::numbers::sqrt2);
    case Activation::gelu_tanh:
      return z / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (z + 0.044715 * z * z * z)));
    case Activation::silu:
      return z / (1 + std::exp(-z));
    case Activation::none:
      break;
  }
  return z;
}

TestCase linear_test_case(const Mask& mask, const LinearParameters& options, i64 batch) {
  const i64 rows = mask.shape().rows;
  const i64 cols = mask.shape().cols;
  const DType dtype = options.dtype;
  const i64 tokens = std::min(batch, kDistinctTokens);
  // Sums come out at about 1, where the activations bend.
  const double row_length = std::max(1.0, mask.density() * static_cast<double>(cols));
  Random random(1);
  Bytes values = random_elements(dtype, stored_values(mask), 3 / std::sqrt(row_length), random);
  const Bytes x = random_elements(dtype, tokens * cols, 1, random);
  const Bytes bias = random_elements(dtype, rows, options.bias ? 1 : 0, random);
  const Bytes residual = random_elements(dtype, tokens * rows, options.residual ? 1 : 0, random);

  std::vector<double> x_by_column(tokens * cols);
  for (i64 i = 0; i < tokens * cols; ++i) {
    x_by_column[i % cols * tokens + i / cols] = load_element(dtype, x.data(), i);
  }
  TestOutput y{Linear::kY, dtype, std::vector<double>(tokens * rows),
               std::vector<double>(tokens * rows), batch * rows};
  share_out(mask.shape().rows, stored_values(mask) * tokens / 4, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end && tokens > 0; ++row) {
      const Sums sums = sum_row(mask, row, dtype, values, x_by_column, tokens);
      const double shift = load_element(dtype, bias.data(), row);
      for (i64 token = 0; token < tokens; ++token) {
        const i64 at = token * rows + row;
        y.expected[at] = activate(options.activation, sums.totals[token] + shift) +
                         load_element(dtype, residual.data(), at);
        y.tolerance[at] =
            error_bound({dtype, options.tf32, sums.terms, sums.magnitude, shift}, y.expected[at]);
      }
    }
  });

  TestCase test;
  test.call.scalars[Linear::kBatch] = batch;
  test.call.scalars[Linear::kXStride] = cols;
  test.call.scalars[Linear::kResidualStride] = rows;
  test.call.scalars[Linear::kYStride] = rows;
  test.inputs.push_back({Linear::kX, x, batch * cols * size_of(dtype)});
  if (options.bias) test.inputs.push_back({Linear::kBias, bias, std::ssize(bias)});
  if (options.residual) test.inputs.push_back({Linear::kResidual, residual, y.bytes()});
  test.outputs.push_back(std::move(y));
  test.weights = [mask, dtype, values = std::move(values)](Layout layout) {
    Bytes packed =
        pack_values(mask, {values.data(), dtype, false}, stored_mask(mask, layout), dtype);
    const i64 size = std::ssize(packed);
    return TestInput{Linear::kW, std::move(packed), size};
  };
  return test;
}

}  // namespace maskforge
