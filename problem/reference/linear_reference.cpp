#include "problem/reference/linear_reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/dtype.h"
#include "problem/mask/mask_ops.h"
#include "problem/ops/parts.h"
#include "problem/reference/fused_reference.h"
#include "problem/reference/quantized_reference.h"
#include "problem/reference/reference.h"
#include "problem/weights/fine.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

// The factors of a product, as a kernel must take them.
struct Factors {
  const Mask& mask;
  DType dtype;   // of the values
  Bytes values;  // BSR
  i64 tokens;
  std::vector<double> x_by_column = {};
  // Otherwise the sizes of the terms are bounded by the weights', since |x| <= x_bound.
  bool x_sizes_vary = false;
  double x_bound = 1;
  std::array<double, kDistinctTokens> x_slack{};  // summed over each token's elements
  std::optional<DeferredNorm> norm = {};

  template <class Element>
  void set_x(Element element) {
    const i64 cols = mask.shape().cols;
    x_by_column.resize(tokens * cols);
    for (i64 i = 0; i < tokens * cols; ++i) x_by_column[i % cols * tokens + i / cols] = element(i);
  }
};

// One output of every distinct token.
std::vector<Sum> sum_row(const Factors& factors, i64 row, double bias) {
  const Mask& mask = factors.mask;
  const Shape block = mask.block();
  const i64 tokens = factors.tokens;
  std::array<double, kDistinctTokens> totals{};
  std::array<double, kDistinctTokens> sizes{};
  double weights = 0;
  double largest = 0;
  i64 terms = 0;
  i64 index = mask.row_start()[row / block.rows];
  for (const i64 block_col : mask.columns(row / block.rows)) {
    const i64 first = (index++ * block.rows + row % block.rows) * block.cols;
    const i64 width = std::min(block.cols, mask.shape().cols - block_col * block.cols);
    for (i64 j = 0; j < width; ++j) {
      const double w = load_element(factors.dtype, factors.values.data(), first + j);
      const double* const x = &factors.x_by_column[(block_col * block.cols + j) * tokens];
      for (i64 token = 0; token < tokens; ++token) totals[token] += w * x[token];
      weights += std::abs(w);
      largest = std::max(largest, std::abs(w));
      if (!factors.x_sizes_vary) continue;
      for (i64 token = 0; token < tokens; ++token) sizes[token] += std::abs(w * x[token]);
    }
    terms += width;
  }
  std::vector<Sum> sums(tokens);
  for (i64 token = 0; token < tokens; ++token) {
    sums[token] = {totals[token], factors.x_sizes_vary ? sizes[token] : weights * factors.x_bound,
                   terms, bias, largest * factors.x_slack.at(token)};
  }
  return sums;
}

TestInput weights_input(Bytes packed) {
  const i64 size = std::ssize(packed);
  return {Linear::kW, std::move(packed), size};
}

std::function<TestInput(Layout)> packer(const Linear& operation, Bytes values) {
  return [parts = operation.options().gated ? operation.masks() : std::vector{operation.mask()},
          options = operation.options(), values = std::move(values)](Layout layout) {
    const DType dtype = options.dtype;
    std::vector<HostValues> own;
    const std::uint8_t* next = values.data();
    for (const Mask& part : parts) {
      own.push_back({next, dtype, false});
      next += stored_values(part) * size_of(dtype);
    }
    Bytes blocks = pack_parts(parts, own, layout, dtype);
    if (!is_fine(layout)) return weights_input(std::move(blocks));
    return weights_input(pack_fine(blocks, layout, max_nonzeros(options, parts)));
  };
}

// Sets the values, and if they are quantized, the test case's weights.
void draw_weights(const Linear& operation, Random& random, Factors& factors, TestCase& test) {
  const LinearParameters& options = operation.options();
  const Mask& mask = operation.mask();
  if (options.quantization == Quantization::none) {
    factors.values =
        random_elements(options.dtype, stored_values(mask), weight_scale(mask), random);
    keep_promises(operation, factors.values);
    return;
  }
  const QuantizedValues quantized = test_weights(operation);
  const std::vector<float> values = dequantize(mask, quantized, options.dtype);
  const ByteView bytes = bytes_of(values);
  factors.dtype = DType::f32;
  factors.values.assign(bytes.begin(), bytes.end());
  test.weights = [input = weights_input(pack_quantized(operation, quantized))](Layout) {
    return input;
  };
}

// A row of W times a deferred LayerNorm's weight, as the bias holds it.
double weighted_sum(const Factors& factors, const DeferredNorm& norm, DType dtype, i64 row) {
  double total = 0;
  visit_runs(factors.mask, false, row, [&](i64 /*block*/, i64 col, i64 width, i64 first) {
    for (i64 j = 0; j < width; ++j)
      total += load_element(factors.dtype, factors.values.data(), first + j) * norm.weight[col + j];
  });
  return rounded_to(dtype, total);
}

void draw_x(const Linear& operation, i64 batch, Random& random, Factors& factors, TestCase& test) {
  const i64 cols = operation.shape().cols;
  const DType dtype = operation.options().dtype;
  if (operation.options().norm_deferred) {
    const DeferredNorm& norm = factors.norm.emplace(add_deferred_norm(operation, random, test));
    factors.set_x([&](i64 i) { return norm.x[i]; });
    factors.x_sizes_vary = true;
    return;
  }
  if (operation.options().norms_x()) {
    const std::vector<Bounded> x = add_norm_of_x(operation, random, test);
    factors.set_x([&](i64 i) {
      const auto [value, tolerance] = x[i];
      factors.x_bound = std::max(factors.x_bound, std::abs(value));
      factors.x_slack.at(i / cols) +=
          rounded_to(dtype, value + tolerance) - rounded_to(dtype, value - tolerance);
      return rounded_to(dtype, value);
    });
    return;
  }
  if (operation.options().quantization != Quantization::fp8) {
    const Bytes x = random_elements(dtype, factors.tokens * cols, 1, random);
    factors.set_x([&](i64 i) { return load_element(dtype, x.data(), i); });
    test.inputs.push_back({Linear::kX, x, batch * cols * size_of(dtype)});
    return;
  }
  const Fp8Activations x = test_activations({factors.tokens, cols}, random);
  const std::vector<float> values = dequantize(x);
  factors.set_x([&](i64 i) { return values[i]; });
  factors.x_sizes_vary = true;
  test.inputs.push_back({Linear::kX, x.codes, batch * cols});
  test.inputs.push_back(scales_input(x, batch));
}

// Hopper's FP8 tensor cores keep about 14 bits of a sum of up to 128 products. So each term may
// lose 2^-13 of that sum's magnitude, and these losses grow like other roundings.
Bounded activated(const LinearParameters& options, const Sum& sum, double residual) {
  const SumOfProducts products{options.dtype, options.tf32, sum.terms, sum.magnitude, sum.bias};
  const auto run = static_cast<double>(std::min(sum.terms, Linear::kFp8Group));
  const double fp8_error = options.quantization == Quantization::fp8
                               ? (std::sqrt(run) + 4) * 0x1p-13 * sum.magnitude
                               : 0;
  const double other_error = fp8_error + sum.slack;
  const double z = sum.total + sum.bias;
  const double value = activate(options.activation, z) + residual;
  const double slope =
      activation_at(options.activation, z + accumulator_error(products) + other_error).slope;
  return {value, error_bound(products, value, slope) + slope * other_error};
}

}  // namespace

Activated activation_at(Activation activation, double z) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::none:
      return {z, 1};
    case Activation::relu:
      return {z < 0 ? 0 : z, 1};
    case Activation::gelu:
      return {z / 2 * std::erfc(-z / std::numbers::sqrt2), 1.13};
    case Activation::gelu_tanh:
      return {z / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (z + 0.044715 * z * z * z))), 1.13};
    case Activation::silu:
      return {z / (1 + std::exp(-z)), 1.1};
    case Activation::relu2:
      return {z < 0 ? 0 : z * z, z < 0 ? 0 : 2 * z};
  }
  fail("{} is no activation", static_cast<int>(activation));
}

Bounded output_of(const LinearParameters& options, const std::array<Sum, 2>& sides,
                  double residual) {
  if (!options.gated) return activated(options, sides[0], residual);
  // Both factors stay in the accumulators. Their product is rounded to that type, and then to Y's.
  LinearParameters wide = options;
  if (wide.dtype != DType::f64) wide.dtype = DType::f32;
  const Bounded a = activated(wide, sides[0], 0);
  wide.activation = Activation::none;
  const Bounded b = activated(wide, sides[1], 0);
  const double value = a.value * b.value + residual;
  const double error = a.tolerance * (std::abs(b.value) + b.tolerance) +
                       b.tolerance * std::abs(a.value) +
                       unit_roundoff(wide.dtype) * std::abs(residual);
  const double rounding = unit_roundoff(wide.dtype) + unit_roundoff(options.dtype);
  return {value, error + rounding * (std::abs(value) + error) + underflow_error(options.dtype)};
}

double weight_scale(const Mask& mask) {
  return 3 / std::sqrt(std::max(1.0, mask.density() * static_cast<double>(mask.shape().cols)));
}

Call contiguous_call(const Linear& operation, i64 batch) {
  const auto [rows, cols] = operation.shape();
  Call call{.scalars = {batch, cols, rows, rows}};
  if (operation.options().quantization == Quantization::fp8)
    call.scalars[Linear::kXScalesStride] = call.scalars[Linear::kYScalesStride] = batch;
  return call;
}

TestCase linear_test_case(const Linear& operation, i64 batch) {
  const LinearParameters& options = operation.options();
  const Mask& mask = operation.mask();
  const i64 rows = operation.shape().rows;
  const DType dtype = options.dtype;
  const i64 tokens = std::min(batch, kDistinctTokens);
  Random random(1);
  TestCase test{.call = contiguous_call(operation, batch)};
  Factors factors{mask, dtype, {}, tokens};
  draw_weights(operation, random, factors, test);
  draw_x(operation, batch, random, factors, test);
  Bytes bias = random_elements(dtype, options.bias_lines() * rows, options.bias ? 1 : 0, random);
  const Bytes residual = random_elements(dtype, tokens * rows, options.residual ? 1 : 0, random);

  TestOutput y{Linear::kY, dtype, std::vector<double>(tokens * rows),
               std::vector<double>(tokens * rows), batch * rows};
  share_out(rows, stored_values(mask) * tokens / 4, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end && tokens > 0; ++row) {
      const auto side = [&](i64 index) {
        const i64 own = index * mask.shape().rows / 2 + row;
        std::vector<Sum> sums =
            sum_row(factors, own, load_element(dtype, bias.data(), index * rows + row));
        if (!factors.norm) return sums;
        double weights = 0;
        if (options.deferred_norm() == Norm::layer) {
          weights = weighted_sum(factors, *factors.norm, dtype, own);
          store_element(dtype, bias.data(), (options.parts() + index) * rows + row, weights);
        }
        for (i64 token = 0; token < tokens; ++token)
          factors.norm->apply(token, weights, sums[token]);
        return sums;
      };
      const std::vector<Sum> sums = side(0);
      const std::vector<Sum> up = options.gated ? side(1) : sums;
      for (i64 token = 0; token < tokens; ++token) {
        const i64 at = token * rows + row;
        const Bounded output =
            output_of(options, {sums[token], up[token]}, load_element(dtype, residual.data(), at));
        y.expected[at] = output.value;
        y.tolerance[at] = output.tolerance;
      }
    }
  });

  if (options.bias) test.inputs.push_back({Linear::kBias, bias, std::ssize(bias)});
  if (options.residual) test.inputs.push_back({Linear::kResidual, residual, y.bytes()});
  if (options.norm_after) add_norm_of_y(operation, random, y, test);
  if (options.next_norm != Norm::none) add_next_norm(operation, random, y, test);
  if (options.rotates()) add_rope(operation, random, y, test);
  if (options.fp8_output) {
    std::ranges::move(fp8_outputs(std::move(y), {batch, rows}), std::back_inserter(test.outputs));
  } else {
    test.outputs.insert(test.outputs.begin(), std::move(y));
  }
  if (!test.weights) test.weights = packer(operation, std::move(factors.values));
  return test;
}

}  // namespace maskforge
