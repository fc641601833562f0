// Experts hold far more weights than a reference can afford to visit. So values repeat with a short
// prime period, as tokens do, and each distinct sum is worked out once. A kernel that takes the
// wrong expert, block or row is off by some multiple of a tile, and still meets other values.
#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "problem/mask/mask_ops.h"
#include "problem/ops/experts.h"
#include "problem/reference/linear_reference.h"
#include "problem/reference/reference.h"

namespace maskforge {
namespace {

constexpr i64 kDistinctWeights = 181;
constexpr i64 kDistinctInputs = 41;   // columns of X, for dW
constexpr i64 kDistinctOutputs = 37;  // and of dY

std::vector<double> as_doubles(DType dtype, const Bytes& elements) {
  std::vector<double> values(elements.size() / size_of(dtype));
  for (i64 i = 0; i < std::ssize(values); ++i) values[i] = load_element(dtype, elements.data(), i);
  return values;
}

// Appends `bytes` bytes in which `period` repeats.
void append_repeated(Bytes& to, ByteView period, i64 bytes) {
  for (i64 done = 0; done < bytes; done += std::ssize(period))
    to.insert(to.end(), period.begin(),
              period.begin() + std::min(std::ssize(period), bytes - done));
}

TestInput ends_input(int buffer, std::span<const i32> ends, const LinearParameters& options) {
  if (std::ssize(ends) != options.experts)
    fail("{} ends for {} experts", ends.size(), options.experts);
  const ByteView bytes = bytes_of(ends);
  return {buffer, {bytes.begin(), bytes.end()}, std::ssize(bytes)};
}

// Calls visit(row, first column, width) for each row of each block, in the order of the values.
// Past a ragged edge the width is less than the block's, or 0.
template <class Visit>
void visit_block_rows(const Mask& mask, Visit visit) {
  const Shape block = mask.block();
  for (i64 block_row = 0; block_row < mask.grid().rows; ++block_row) {
    for (const i64 block_col : mask.columns(block_row)) {
      const i64 col = block_col * block.cols;
      const i64 width = std::min(block.cols, mask.shape().cols - col);
      for (i64 row = block_row * block.rows; row < (block_row + 1) * block.rows; ++row)
        visit(row, col, row < mask.shape().rows ? width : 0);
    }
  }
}

TestInput values_input(const Linear& operation, const Bytes& period, std::span<const Range> runs) {
  constexpr i64 kLargeBytes = i64{16} << 20;
  const i64 size = size_of(operation.options().dtype);
  const i64 bytes = stored_values(operation.mask()) * size;
  const std::vector<Mask> parts = operation.masks();
  if (bytes > kLargeBytes) return {Linear::kW, period, bytes};
  Bytes values;
  append_repeated(values, period, bytes);
  std::uint8_t* next = values.data();
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Range run = runs[i * runs.size() / parts.size()];
    if (run.begin == run.end) std::fill_n(next, stored_values(parts[i]) * size, 0xff);
    next += stored_values(parts[i]) * size;
  }
  return {Linear::kW, std::move(values), bytes};
}

// The sums over one row of one block. They depend on the block's column, and on the place in the
// period at which the row starts.
class PeriodicSums {
 public:
  PeriodicSums(const Linear& operation, const std::vector<double>& weights,
               const std::vector<double>& x)
      : operation_(operation),
        mask_(operation.mask()),
        tokens_(std::ssize(x) / mask_.shape().cols),
        totals_(mask_.grid().cols * kDistinctWeights * tokens_),
        magnitudes_(mask_.grid().cols * kDistinctWeights) {
    const i64 cols = mask_.shape().cols;
    const i64 step = operation.in_place().transposed ? mask_.block().rows : 1;
    share_out(kDistinctWeights, kDistinctWeights * std::ssize(x), [&](i64 begin, i64 end) {
      for (i64 col = 0; col < cols; ++col) {
        const i64 first = col / mask_.block().cols * kDistinctWeights;
        const i64 shift = col % mask_.block().cols * step;
        for (i64 phase = begin; phase < end; ++phase) {
          const double w = weights[(phase + shift) % kDistinctWeights];
          magnitudes_[first + phase] += std::abs(w);
          for (i64 token = 0; token < tokens_; ++token)
            totals_[(first + phase) * tokens_ + token] += w * x[token * cols + col];
        }
      }
    });
  }

  // For each distinct token, of a row of the stacked mask.
  std::array<Sum, kDistinctTokens> of_row(i64 row, double bias) const {
    const Shape block = mask_.block();
    const bool transposed = operation_.in_place().transposed;
    std::array<Sum, kDistinctTokens> sums;
    sums.fill({.bias = bias});
    i64 index = mask_.row_start()[row / block.rows];
    for (const i64 block_col : mask_.columns(row / block.rows)) {
      const i64 held = transposed ? operation_.slots()[index] : index;
      const i64 start =
          held * block.rows * block.cols + row % block.rows * (transposed ? 1 : block.cols);
      const i64 at = block_col * kDistinctWeights + start % kDistinctWeights;
      const i64 width = std::min(block.cols, mask_.shape().cols - block_col * block.cols);
      for (i64 token = 0; token < tokens_; ++token) {
        sums[token].total += totals_[at * tokens_ + token];
        sums[token].magnitude += magnitudes_[at];
        sums[token].terms += width;
      }
      ++index;
    }
    return sums;
  }

 private:
  const Linear& operation_;
  const Mask& mask_;
  i64 tokens_;
  std::vector<double> totals_;
  std::vector<double> magnitudes_;
};

// Rows of `length` elements, in each of which one row of `periods` repeats.
TestInput with_repeated_columns(int buffer, DType dtype, const Bytes& periods, i64 period,
                                Shape shape) {
  const i64 size = size_of(dtype);
  TestInput input{buffer, {}, shape.rows * shape.cols * size};
  for (i64 at = 0; at < std::ssize(periods); at += period * size)
    append_repeated(input.pattern, ByteView(periods).subspan(at, period * size), shape.cols * size);
  return input;
}

// One expert's distinct elements of dW: a row for each distinct column of dY.
std::vector<Sum> distinct_gradients(const std::vector<double>& x, const std::vector<double>& dy,
                                    Range run) {
  constexpr i64 kPeriod = kDistinctTokens * kDistinctGradients;
  std::vector<Sum> sums(kDistinctOutputs * kDistinctInputs, {.terms = run.end - run.begin});
  for (i64 token = run.begin; token < std::min(run.end, run.begin + kPeriod); ++token) {
    const auto repeats = static_cast<double>(ceil_div(run.end - token, kPeriod));
    const double* const inputs = &x[token % kDistinctTokens * kDistinctInputs];
    for (i64 row = 0; row < kDistinctOutputs; ++row) {
      const double factor = repeats * dy[token % kDistinctGradients * kDistinctOutputs + row];
      for (i64 col = 0; col < kDistinctInputs; ++col) {
        sums[row * kDistinctInputs + col].total += factor * inputs[col];
        sums[row * kDistinctInputs + col].magnitude += std::abs(factor);
      }
    }
  }
  return sums;
}

}  // namespace

TestCase experts_test_case(const Linear& operation, i64 batch, std::span<const i32> ends) {
  const LinearParameters& options = operation.options();
  const DType dtype = options.dtype;
  const i64 rows = operation.shape().rows;
  const i64 cols = operation.shape().cols;
  Random random(1);
  const Bytes weights =
      random_elements(dtype, kDistinctWeights, weight_scale(operation.mask()), random);
  const Bytes x = random_elements(dtype, std::min(batch, kDistinctTokens) * cols, 1, random);
  const Bytes bias = random_elements(dtype, options.parts() * rows, options.bias ? 1 : 0, random);
  TestCase test{.call = contiguous_call(operation, batch)};
  if (options.bias) test.inputs.push_back({Linear::kBias, bias, std::ssize(bias)});
  test.inputs.push_back({Linear::kX, x, batch * cols * size_of(dtype)});
  test.inputs.push_back(ends_input(Linear::kEnds, ends, options));

  const std::vector<Range> runs = runs_of(ends, batch);
  TestOutput::Rows order{rows, rows};
  i64 distinct = 0;
  for (const Range run : runs) {
    for (i64 i = 0; i < run.end - run.begin; ++i)
      order.sources.push_back(static_cast<i32>(distinct + i % kDistinctTokens));
    distinct += std::min(run.end - run.begin, kDistinctTokens);
  }
  order.sources.resize(batch, static_cast<i32>(distinct++));  // the rows after the last run
  TestOutput y{Linear::kY, dtype, std::vector<double>(distinct * rows),
               std::vector<double>(distinct * rows), batch * rows};
  const PeriodicSums periodic(operation, as_doubles(dtype, weights), as_doubles(dtype, x));
  const i64 part_rows = operation.mask().shape().rows / options.parts();
  share_out(rows, distinct * rows * 16, [&](i64 begin, i64 end) {
    for (i64 expert = 0; expert < options.experts; ++expert) {
      const Range run = runs[expert];
      for (i64 row = begin; row < end && run.begin < run.end; ++row) {
        const auto side = [&](i64 index) {
          const i64 part = expert * (options.gated ? 2 : 1) + index;
          return periodic.of_row(part * part_rows + row,
                                 load_element(dtype, bias.data(), part * rows + row));
        };
        const auto sums = side(0);
        const auto up = options.gated ? side(1) : sums;
        for (i64 at = run.begin; at < std::min(run.end, run.begin + kDistinctTokens); ++at) {
          const i64 token = at % kDistinctTokens;
          const Bounded output = output_of(options, {sums[token], up[token]});
          y.expected[order.sources[at] * rows + row] = output.value;
          y.tolerance[order.sources[at] * rows + row] = output.tolerance;
        }
      }
    }
  });
  if (!are_valid_ends(ends, batch)) std::ranges::fill(y.expected, NAN);
  y.rows = std::move(order);
  test.outputs.push_back(std::move(y));
  test.weights = [input = values_input(operation, weights, runs)](Layout) { return input; };
  return test;
}

TestCase experts_test_case(const WeightGradient& operation, i64 batch, std::span<const i32> ends,
                           bool accumulates) {
  const LinearParameters& options = operation.options();
  const DType dtype = options.dtype;
  const DType result = operation.gradient_dtype();
  const Shape shape = operation.shape();
  const i64 length = operation.mask().block().cols;
  // Sums of any batch stay well within the range of f16.
  const double scale = std::min(1.0, 4096 / static_cast<double>(batch + 1));
  Random random(1);
  const Bytes x =
      random_elements(dtype, std::min(batch, kDistinctTokens) * kDistinctInputs, 1, random);
  const Bytes dy =
      random_elements(dtype, std::min(batch, kDistinctGradients) * kDistinctOutputs, scale, random);
  TestCase test{.call = {.scalars = {batch, shape.cols, shape.rows, accumulates ? 1 : 0}}};
  test.inputs.push_back(
      with_repeated_columns(WeightGradient::kX, dtype, x, kDistinctInputs, {batch, shape.cols}));
  test.inputs.push_back(
      with_repeated_columns(WeightGradient::kDy, dtype, dy, kDistinctOutputs, {batch, shape.rows}));
  test.inputs.push_back(ends_input(WeightGradient::kEnds, ends, options));

  const i64 distinct = shape.cols % length == 0 ? std::min(length, kDistinctInputs) : length;
  TestOutput::Rows order{length, distinct};
  TestOutput dw{WeightGradient::kDw, result, {}, {}, stored_values(operation.mask())};
  Bytes before;  // a pattern like that of dW
  const std::vector<Range> runs = runs_of(ends, batch);
  const std::vector<Mask> parts = operation.masks();
  for (std::size_t expert = 0; expert < parts.size(); ++expert) {
    const std::vector<Sum> sums =
        distinct_gradients(as_doubles(dtype, x), as_doubles(dtype, dy), runs[expert]);
    std::map<std::array<i64, 3>, i32> sources;
    visit_block_rows(parts[expert], [&](i64 row, i64 col, i64 width) {
      const auto [source, is_new] =
          sources.try_emplace({row % kDistinctOutputs, col % kDistinctInputs, width},
                              static_cast<i32>(std::ssize(dw.expected) / distinct));
      order.sources.push_back(source->second);
      for (i64 j = 0; is_new && j < distinct; ++j) {
        double start = 0;
        if (accumulates) {
          before.resize(before.size() + size_of(result));
          store_element(result, before.data(), std::ssize(dw.expected), 4 * random.symmetric());
          start = load_element(result, before.data(), std::ssize(dw.expected));
        }
        const Sum sum =
            j < width ? sums[row % kDistinctOutputs * kDistinctInputs + (col + j) % kDistinctInputs]
                      : Sum{};
        dw.expected.push_back(start + sum.total);
        const SumOfProducts bound{result, options.tf32, sum.terms, sum.magnitude, start};
        dw.tolerance.push_back(sum.terms == 0 ? 0 : error_bound(bound, dw.expected.back()));
      }
    });
  }
  if (accumulates) {
    TestInput& held = test.inputs.emplace_back(TestInput{WeightGradient::kDw, {}, dw.bytes()});
    const i64 size = size_of(result);
    for (const i64 source : order.sources) {
      append_repeated(held.pattern,
                      ByteView(before).subspan(source * distinct * size, distinct * size),
                      length * size);
    }
  }
  if (!are_valid_ends(ends, batch)) std::ranges::fill(dw.expected, NAN);
  dw.rows = std::move(order);
  test.outputs.push_back(std::move(dw));
  return test;
}

}  // namespace maskforge
