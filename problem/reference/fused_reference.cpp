#include "problem/reference/fused_reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/dtype.h"
#include "problem/reference/reference.h"
#include "problem/weights/quantized.h"

namespace maskforge {
namespace {

// Large enough to show in the result.
constexpr double kEpsilon = 0.02;

using Row = std::vector<Bounded>;

Bounded rounded(DType dtype, const Bounded& exact) {
  const double size = std::abs(exact.value) + exact.tolerance;
  return {exact.value, exact.tolerance + unit_roundoff(dtype) * size + underflow_error(dtype)};
}

// Adds random rows that repeat to `rows`, and returns the distinct ones.
std::vector<double> add_input(TestCase& test, int buffer, DType dtype, Shape shape,
                              Random& random) {
  const i64 count = std::min(shape.rows, kDistinctTokens) * shape.cols;
  const Bytes pattern = random_elements(dtype, count, 1, random);
  test.inputs.push_back({buffer, pattern, shape.rows * shape.cols * size_of(dtype)});
  std::vector<double> values(count);
  for (i64 i = 0; i < count; ++i) values[i] = load_element(dtype, pattern.data(), i);
  return values;
}

class NormReference {
 public:
  NormReference(Norm kind, DType dtype, i64 length, int weight_buffer, Random& random,
                TestCase& test)
      : centres_(kind == Norm::layer),
        dtype_(dtype),
        weight_(add_input(test, weight_buffer, dtype, {1, length}, random)),
        bias_(centres_ ? add_input(test, Linear::kNormBias, dtype, {1, length}, random)
                       : std::vector<double>(length)) {
    test.call.scalars[Linear::kEpsilon] = std::bit_cast<i64>(kEpsilon);
  }

  // Errors in the row move its mean by at most their mean, and its deviation by at most their root
  // mean square. The kernel's own sums add roundings that grow like the root of their length.
  void apply(std::span<Bounded> row) const {
    const auto mean_of = [&](auto term) {
      double total = 0;
      for (const Bounded& x : row) total += term(x);
      return total / static_cast<double>(row.size());
    };
    const double arithmetic =
        (std::sqrt(static_cast<double>(row.size())) + 16) * last_place(dtype_);
    const double mean = centres_ ? mean_of([](Bounded x) { return x.value; }) : 0;
    const double shift =
        centres_ ? mean_of([&](Bounded x) { return x.tolerance + arithmetic * std::abs(x.value); })
                 : 0;
    const double deviation =
        std::sqrt(kEpsilon + mean_of([&](Bounded x) { return std::pow(x.value - mean, 2); }));
    const double spread = std::sqrt(mean_of([](Bounded x) { return x.tolerance * x.tolerance; }));
    const double least = std::max(deviation - spread, std::sqrt(kEpsilon));
    for (std::size_t i = 0; i < row.size(); ++i) {
      const double unit = (row[i].value - mean) / deviation;
      const double error = (row[i].tolerance + shift + std::abs(unit) * spread) / least +
                           arithmetic * std::abs(unit);
      row[i] = {unit * weight_[i] + bias_[i],
                error * std::abs(weight_[i]) + last_place(dtype_) * std::abs(bias_[i])};
    }
  }

 private:
  bool centres_;
  DType dtype_;
  std::vector<double> weight_;
  std::vector<double> bias_;
};

// Has `change` work on each run of so many elements, and rounds the result.
template <class Change>
void change_runs(TestOutput& y, i64 length, Change change) {
  Row row(length);
  for (i64 run = 0; run * length < std::ssize(y.expected); ++run) {
    for (i64 i = 0; i < length; ++i)
      row[i] = {y.expected[run * length + i], y.tolerance[run * length + i]};
    if (!change(run, row)) continue;
    for (i64 i = 0; i < length; ++i) {
      y.expected[run * length + i] = row[i].value;
      y.tolerance[run * length + i] = rounded(y.dtype, row[i]).tolerance;
    }
  }
}

// Each token has a mean and a size of its own.
void vary_tokens(DType dtype, i64 length, Random& random, std::vector<double>& x) {
  for (i64 first = 0; first < std::ssize(x); first += length) {
    const double mean = random.symmetric();
    const double size = std::exp2(2 * random.symmetric());
    for (i64 i = first; i < first + length; ++i) x[i] = rounded_to(dtype, size * (mean + x[i]));
  }
}

void store_elements(DType dtype, std::span<const double> values, Bytes& to) {
  to.resize(values.size() * size_of(dtype));
  for (i64 i = 0; i < std::ssize(values); ++i) store_element(dtype, to.data(), i, values[i]);
}

// Of one token. Errors in a group move the root of its squares by at most their own.
Row statistics_of_row(Norm kind, std::span<const Bounded> row) {
  const double arithmetic = Linear::kStatisticsGroup * last_place(DType::f32);
  Row squares;
  Row sums;
  for (std::size_t first = 0; first < row.size(); first += Linear::kStatisticsGroup) {
    const auto group =
        row.subspan(first, std::min<std::size_t>(Linear::kStatisticsGroup, row.size() - first));
    Bounded sum{0, 0};
    double size = 0;
    for (const Bounded& y : group) {
      sum = {sum.value + y.value, sum.tolerance + y.tolerance};
      size += std::abs(y.value) + y.tolerance;
    }
    const auto count = static_cast<double>(group.size());
    const double mean = kind == Norm::layer ? sum.value / count : 0;
    double total = 0;
    double errors = 0;
    for (const Bounded& y : group) {
      total += std::pow(y.value - mean, 2);
      errors += std::pow(y.tolerance + arithmetic * size / count, 2);
    }
    const double most = std::pow(std::sqrt(total) + std::sqrt(errors), 2) * (1 + arithmetic);
    squares.push_back(rounded(DType::f32, {total, most - total}));
    if (kind == Norm::layer)
      sums.push_back(rounded(DType::f32, {sum.value, sum.tolerance + arithmetic * size}));
  }
  squares.insert(squares.end(), sums.begin(), sums.end());
  return squares;
}

void append(TestOutput& output, const Bounded& element) {
  output.expected.push_back(element.value);
  output.tolerance.push_back(element.tolerance);
}

// The tokens take the slots from the last to the first.
void add_cache(const Linear& operation, const TestOutput& y, TestCase& test) {
  const i64 batch = test.call.scalars[Linear::kCacheSlots] = test.call.scalars[Linear::kBatch];
  const i64 rows = operation.shape().rows;
  const i64 length = operation.options().rope_key_heads * operation.head_size();
  std::vector<i32> slots(batch);
  TestOutput::Rows order{length, length};
  for (i64 token = 0; token < batch; ++token) {
    slots[token] = static_cast<i32>(batch - 1 - token);
    order.sources.push_back(static_cast<i32>(slots[token] % kDistinctTokens));
  }
  const ByteView bytes = bytes_of(slots);
  test.inputs.push_back({Linear::kSlots, {bytes.begin(), bytes.end()}, std::ssize(bytes)});
  for (const Linear::Buffer buffer : {Linear::kKeyCache, Linear::kValueCache}) {
    TestOutput cache{buffer, y.dtype, {}, {}, batch * length, order};
    const i64 first = rows - (buffer == Linear::kKeyCache ? 2 : 1) * length;
    for (i64 at = first; at < std::ssize(y.expected); at += rows) {
      std::copy_n(&y.expected[at], length, std::back_inserter(cache.expected));
      std::copy_n(&y.tolerance[at], length, std::back_inserter(cache.tolerance));
    }
    test.outputs.push_back(std::move(cache));
  }
}

}  // namespace

std::vector<Bounded> add_norm_of_x(const Linear& operation, Random& random, TestCase& test) {
  const DType dtype = operation.options().dtype;
  const i64 batch = test.call.scalars[Linear::kBatch];
  const i64 cols = test.call.scalars[Linear::kUnnormedStride] = operation.shape().cols;
  const NormReference norm(operation.options().norm, dtype, cols, Linear::kNormWeight, random,
                           test);
  std::vector<double> drawn = add_input(test, Linear::kUnnormed, dtype, {batch, cols}, random);
  vary_tokens(dtype, cols, random, drawn);
  store_elements(dtype, drawn, test.inputs.back().pattern);
  Row x(drawn.size());
  for (std::size_t i = 0; i < x.size(); ++i) x[i].value = drawn[i];
  for (i64 first = 0; first < std::ssize(x); first += cols)
    norm.apply(std::span(x).subspan(first, cols));
  TestOutput normed{.buffer = Linear::kX, .dtype = dtype, .elements = batch * cols};
  for (const Bounded& each : x) append(normed, rounded(dtype, each));
  test.outputs.push_back(std::move(normed));
  return x;
}

void DeferredNorm::apply(i64 token, double weights, Sum& sum) const {
  const auto [factor, mean, mean_error] = tokens[token];
  sum.total = factor * (sum.total - mean * weights);
  sum.magnitude = factor * (sum.magnitude + std::abs(mean * weights));
  sum.slack = error * std::abs(sum.total) + factor * mean_error * std::abs(weights);
}

DeferredNorm add_deferred_norm(const Linear& operation, Random& random, TestCase& test) {
  const DType dtype = operation.options().dtype;
  const Norm kind = operation.options().norm;
  const i64 batch = test.call.scalars[Linear::kBatch];
  const i64 cols = operation.shape().cols;
  test.call.scalars[Linear::kEpsilon] = std::bit_cast<i64>(kEpsilon);
  DeferredNorm norm{.x = add_input(test, Linear::kX, dtype, {batch, cols}, random),
                    .error = (std::sqrt(static_cast<double>(cols)) + 16) * last_place(dtype)};
  vary_tokens(dtype, cols, random, norm.x);
  for (i64 i = 0; i < cols; ++i) norm.weight.push_back(rounded_to(dtype, random.symmetric()));
  std::vector<double> statistics;
  for (auto x = norm.x.begin(); x != norm.x.end(); x += cols) {
    const auto mean_of = [&](auto term) {
      return std::transform_reduce(x, x + cols, 0.0, std::plus(), term) / static_cast<double>(cols);
    };
    const double mean = kind == Norm::layer ? mean_of(std::identity()) : 0;
    const double variance = mean_of([&](double value) { return std::pow(value - mean, 2); });
    norm.tokens.push_back({1 / std::sqrt(variance + kEpsilon), mean,
                           norm.error * mean_of([](double value) { return std::abs(value); })});
    Row row(cols);
    for (i64 i = 0; i < cols; ++i)
      row[i].value = std::exchange(x[i], rounded_to(dtype, x[i] * norm.weight[i]));
    for (const Bounded& each : statistics_of_row(kind, row)) statistics.push_back(each.value);
  }
  store_elements(dtype, norm.x, test.inputs.back().pattern);
  test.inputs.push_back({Linear::kXStatistics, {}, batch * statistics_of(kind, cols) * 4});
  store_elements(DType::f32, statistics, test.inputs.back().pattern);
  return norm;
}

void add_next_norm(const Linear& operation, Random& random, const TestOutput& y, TestCase& test) {
  const Norm kind = operation.options().next_norm;
  const i64 rows = operation.shape().rows;
  const std::vector<double> weight =
      add_input(test, Linear::kNextWeight, y.dtype, {1, rows}, random);
  TestOutput weighted{.buffer = Linear::kWeighted, .dtype = y.dtype, .elements = y.elements};
  TestOutput statistics{.buffer = Linear::kYStatistics,
                        .dtype = DType::f32,
                        .elements = y.elements / rows * statistics_of(kind, rows)};
  Row row(rows);
  for (i64 first = 0; first < std::ssize(y.expected); first += rows) {
    for (i64 i = 0; i < rows; ++i) {
      row[i] = {y.expected[first + i], y.tolerance[first + i]};
      append(weighted,
             rounded(y.dtype, {row[i].value * weight[i], row[i].tolerance * std::abs(weight[i])}));
    }
    for (const Bounded& each : statistics_of_row(kind, row)) append(statistics, each);
  }
  test.outputs.push_back(std::move(weighted));
  test.outputs.push_back(std::move(statistics));
}

void add_norm_of_y(const Linear& operation, Random& random, TestOutput& y, TestCase& test) {
  const i64 rows = operation.shape().rows;
  const NormReference norm(operation.options().norm, y.dtype, rows, Linear::kNormWeight, random,
                           test);
  change_runs(y, rows, [&](i64 /*token*/, Row& row) {
    norm.apply(row);
    return true;
  });
}

void add_rope(const Linear& operation, Random& random, TestOutput& y, TestCase& test) {
  const LinearParameters& options = operation.options();
  const i64 size = test.call.scalars[Linear::kRopeStride] = operation.head_size();
  const Shape tables{test.call.scalars[Linear::kBatch], size};
  const std::vector<double> cos = add_input(test, Linear::kCos, y.dtype, tables, random);
  const std::vector<double> sin = add_input(test, Linear::kSin, y.dtype, tables, random);
  std::vector<NormReference> norms;
  for (const Linear::Buffer weight : {Linear::kQWeight, Linear::kKWeight}) {
    if (options.qk_norm) norms.emplace_back(Norm::rms, y.dtype, size, weight, random, test);
  }
  change_runs(y, size, [&](i64 run, Row& row) {
    const i64 head = run % options.all_heads();
    if (head >= options.rope_heads + options.rope_key_heads) return false;
    if (options.qk_norm) norms[head < options.rope_heads ? 0 : 1].apply(row);
    const Row before = row;
    for (i64 i = 0; i < size; ++i) {
      const i64 at = run / options.all_heads() * size + i;
      row[i] = {0, 0};
      for (const auto& [x, factor] :
           {std::pair{before[i], cos[at]},
            {before[(i + size / 2) % size], i < size / 2 ? -sin[at] : sin[at]}}) {
        row[i].value += x.value * factor;
        row[i].tolerance +=
            (x.tolerance + last_place(y.dtype) * std::abs(x.value)) * std::abs(factor);
      }
    }
    return true;
  });
  add_cache(operation, y, test);
}

}  // namespace maskforge
