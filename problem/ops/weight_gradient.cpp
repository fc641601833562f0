#include "problem/ops/weight_gradient.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "problem/mask/mask_ops.h"
#include "problem/ops/experts.h"
#include "problem/ops/parts.h"
#include "problem/reference/convolution_reference.h"
#include "problem/reference/reference.h"

namespace maskforge {
namespace {

// For each column, the sum of X over the tokens that have each of the distinct gradients.
std::vector<double> x_by_gradient(DType dtype, const Bytes& x, i64 cols, i64 batch) {
  constexpr i64 kPeriod = kDistinctTokens * kDistinctGradients;
  std::vector<double> sums(cols * kDistinctGradients);
  for (i64 token = 0; token < std::min(batch, kPeriod); ++token) {
    const auto repeats = static_cast<double>(ceil_div(batch - token, kPeriod));
    for (i64 col = 0; col < cols; ++col) {
      sums[col * kDistinctGradients + token % kDistinctGradients] +=
          repeats * load_element(dtype, x.data(), token % kDistinctTokens * cols + col);
    }
  }
  return sums;
}

TestCase make_test_case(const WeightGradient& operation, i64 point, bool accumulates) {
  const i64 batch = operation.tokens(point);
  if (const int experts = operation.options().experts; experts > 0)
    return experts_test_case(operation, batch, test_ends(experts, batch), accumulates);
  const Mask& mask = operation.mask();
  const Shape shape = mask.shape();
  const Shape block = mask.block();
  const LinearParameters& options = operation.options();
  const DType dtype = options.dtype;
  const DType result = operation.gradient_dtype();
  const std::span<const i32> slots = operation.slots().taken();
  const i64 gradients = std::min(batch, kDistinctGradients);
  const i64 count = operation.capacity() * block.rows * block.cols;
  // Sums of any batch stay well within the range of f16.
  const double scale = std::min(1.0, 4096 / static_cast<double>(batch + 1));
  Random random(1);
  const std::optional<ConvWindow>& window = operation.window();
  const Shape x_shape{window ? window->tuned(point).source_pixels() : batch, operation.x_cols()};
  const Bytes x =
      random_elements(dtype, std::min(x_shape.rows, kDistinctTokens) * x_shape.cols, 1, random);
  const Bytes dy = random_elements(dtype, gradients * shape.rows, scale, random);
  const Bytes before = random_elements(result, accumulates ? count : 0, 4, random);
  const std::vector<double> x_sums =
      window ? pixels_by_gradient(*window, window->tuned(point), dtype, x)
             : x_by_gradient(dtype, x, shape.cols, batch);

  TestOutput dw{WeightGradient::kDw, result, std::vector<double>(count), std::vector<double>(count),
                count};
  for (i64 i = 0; accumulates && i < count; ++i)
    dw.expected[i] = load_element(result, before.data(), i);
  share_out(shape.rows, stored_values(mask) * gradients / 4, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      std::array<double, kDistinctGradients> own{};
      double magnitude = 0;  // bounds the sum of the terms' sizes, since |x| <= 1
      for (i64 i = 0; i < gradients; ++i) {
        own[i] = load_element(dtype, dy.data(), i * shape.rows + row);
        magnitude +=
            std::abs(own[i]) * static_cast<double>(ceil_div(batch - i, kDistinctGradients));
      }
      i64 index = mask.row_start()[row / block.rows];
      for (const i64 block_col : mask.columns(row / block.rows)) {
        const i64 first_col = block_col * block.cols;
        i64 at = (slots[index++] * block.rows + row % block.rows) * block.cols;
        for (i64 col = first_col; col < std::min(first_col + block.cols, shape.cols); ++col, ++at) {
          const double start = dw.expected[at];
          for (i64 i = 0; i < gradients; ++i)
            dw.expected[at] += own[i] * x_sums[col * kDistinctGradients + i];
          dw.tolerance[at] =
              error_bound({result, options.tf32, batch, magnitude, start}, dw.expected[at]);
        }
      }
    }
  });

  TestCase test;
  test.call.scalars = {batch, x_shape.cols, shape.rows, accumulates ? 1 : 0};
  if (window) window->set_scalars(window->tuned(point), test.call);
  test.inputs.push_back({WeightGradient::kX, x, x_shape.rows * x_shape.cols * size_of(dtype)});
  test.inputs.push_back({WeightGradient::kDy, dy, batch * shape.rows * size_of(dtype)});
  if (accumulates) test.inputs.push_back({WeightGradient::kDw, before, dw.bytes()});
  test.outputs.push_back(std::move(dw));
  return test;
}

}  // namespace

WeightGradient::WeightGradient(Mask mask, const LinearParameters& options, Slots slots)
    : given_{mask}, mask_(std::move(mask)), options_(options), slots_(std::move(slots)) {
  check_parts(given_, options);
  window_ = window_of(options, mask_, false);
}

WeightGradient::WeightGradient(std::vector<Mask> parts, const LinearParameters& options)
    : given_(std::move(parts)),
      mask_(checked_stack(given_, options)),
      options_(options),
      slots_(mask_.blocks(), mask_.blocks()) {
  check_has_gradients(options);
}

TestCase WeightGradient::test_case(i64 batch) const { return make_test_case(*this, batch, false); }

TestCase WeightGradient::accumulating_test_case(i64 batch) const {
  return make_test_case(*this, batch, true);
}

double WeightGradient::flop(i64 batch) const {
  return 2 * static_cast<double>(tokens(batch)) * static_cast<double>(stored_values(mask_)) /
         options_.parts();
}

double WeightGradient::bytes(i64 batch) const {
  const Shape used = used_extent(mask_);
  const i64 x_rows = window_ ? window_->tuned(batch).source_pixels() : batch;
  return static_cast<double>(tokens(batch) * ceil_div(used.rows, options_.parts()) +
                             x_rows * std::min(x_cols(), used.cols)) *
             size_of(options_.dtype) +
         static_cast<double>(stored_values(mask_)) * size_of(gradient_dtype());
}

}  // namespace maskforge
