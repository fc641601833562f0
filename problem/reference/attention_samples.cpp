#include "problem/reference/attention_samples.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "base/dtype.h"
#include "problem/ops/causal_window.h"
#include "problem/reference/attention_bounds.h"
#include "problem/reference/mod_evaluator.h"
#include "problem/reference/reference.h"

namespace maskforge {
namespace {

using A = Attention;
using Row = std::vector<double>;  // the columns that repeat

constexpr int kSamples = 24;
constexpr i64 kSide = 8;  // of each dimension of the mod's tensors, whose strides are 1
constexpr double kUnchecked = -1;
constexpr double kLargest = 3e4;  // f16 has room for it

Bytes tensor_of(Mod::Stored stored) {
  const i64 size = Mod::bytes(stored);
  Bytes bytes(kSide * Mod::kMaxRank * size);
  for (i64 i = 0; i < kSide * Mod::kMaxRank; ++i) {
    if (Mod::type_of(stored) == Mod::Type::real) {
      store_element(Mod::dtype_of(stored), bytes.data(), i, static_cast<double>(i % 5 + 1) / 256);
    } else {
      bytes[i * size] = stored == Mod::Stored::boolean ? (i % 4 != 2 ? 1 : 0) : 1 + i % 3 * 7;
    }
  }
  return bytes;
}

void add_operands(const Mod& mod, TestCase& test) {
  const std::span words = std::span(test.call.scalars).subspan(A::kModWords);
  for (int i = 0; i < Mod::kMaxTensors; ++i) {
    const Mod::Operand& tensor = mod.tensors()[i];
    if (!tensor.is_used()) continue;
    const Bytes bytes = tensor_of(tensor.stored);
    test.inputs.push_back({A::kModTensors + i, bytes, std::ssize(bytes)});
    for (int j = 0; j < 2 * tensor.rank; ++j) words[tensor.word + j] = j % 2 == 0 ? kSide : 1;
  }
  for (const Mod::Operand& number : mod.numbers()) {
    if (number.is_used())
      words[number.word] = number.stored == Mod::Stored::f32 ? std::bit_cast<i64>(1.5) : 100;
  }
}

class Samples {
 public:
  Samples(const Attention& operation, TestCase& test)
      : operation_(operation), options_(operation.options()), test_(test) {
    for (const TestInput& input : test.inputs) {
      patterns_[input.buffer] = input.pattern;
      buffers_[input.buffer] = input.pattern.data();
    }
    for (TestOutput& output : test.outputs) {
      const TestOutput::Rows rows = output.rows.value_or(TestOutput::Rows{1, 1});
      columns_ = std::max(columns_, rows.distinct);
      output.rows = {rows.length, rows.distinct, std::vector<i32>(output.elements / rows.length)};
      output.expected.assign(rows.distinct, 0);
      output.tolerance.assign(rows.distinct, kUnchecked);
    }
  }

  void add() {
    Random random(2);
    for (int i = 0; i < kSamples; ++i) {
      const auto draw = [&](i64 count) { return i == 0 ? count - 1 : random.below(count); };
      const i64 sequence = draw(scalars_[A::kSequences]);
      const i64 head = draw(options_.heads);
      const i64 query = draw(lengths_.rows);
      if (operation_.pass() != AttentionPass::backward) {
        add_output(sequence, head, query);
        continue;
      }
      add_gradient(A::kDq, sequence, head, query);
      for (const A::Buffer buffer : {A::kDk, A::kDv})
        add_gradient(buffer, sequence, head / group_, draw(lengths_.cols));
    }
  }

 private:
  double element(A::Buffer buffer, DType dtype, i64 index) const {
    return load_element(dtype, patterns_[buffer].data(),
                        index % (std::ssize(patterns_[buffer]) / size_of(dtype)));
  }

  Row row(A::Buffer buffer, i64 sequence, i64 head, i64 token) const {
    if (options_.page_size > 0 && buffer != A::kQ) {
      sequence =
          static_cast<const i32*>(buffers_[A::kPageTable])[sequence * scalars_[A::kPageTablePitch] +
                                                           token / options_.page_size];
      token %= options_.page_size;
    }
    const i64* const strides = &scalars_[A::stride_slot(buffer, A::kSequence)];
    Row values(columns_);
    for (i64 i = 0; i < std::min<i64>(columns_, operation_.row_size(buffer)); ++i) {
      values[i] = element(buffer, options_.dtype,
                          sequence * strides[0] + head * strides[1] + token * strides[2] + i);
    }
    return values;
  }

  double dot(const Row& a, const Row& b, i64 size) const {
    double sum = 0;
    for (i64 i = 0; i < columns_; ++i)
      sum += a[i] * b[i] * static_cast<double>(ceil_div(size - i, columns_));
    return sum;
  }

  // Nothing, if the query does not see the key.
  std::optional<ModEvaluator::Result> score(i64 sequence, i64 head, i64 query, i64 key) {
    const Mask& mask = operation_.mask_of(head);
    const i64 position = window_.position(query);
    const i64 block_row =
        (options_.page_size > 0 ? decoding_row(mask, position) : query) / mask.block().rows;
    const i64 block_col = key / mask.block().cols;
    if (!window_.shows(query, key) ||
        !std::ranges::binary_search(mask.columns(block_row), block_col)) {
      return std::nullopt;
    }
    const double product = dot(row(A::kQ, sequence, head, query),
                               row(A::kK, sequence, head / group_, key), options_.head_size);
    const auto result = evaluate_({sequence, head, position, key, query}, scale_ * product);
    const bool is_full = options_.full_lists && !is_partial_in_test(mask, block_row, block_col);
    if (!(is_full || result.is_shown) || result.score == -HUGE_VAL) return std::nullopt;
    error_ = std::max(error_, result.error);
    gain_ = std::max(gain_, std::abs(result.slope));
    return result;
  }

  template <class Bound>
  void expect(A::Buffer buffer, i64 index, const Row& values, Bound bound) {
    const AttentionBounds bounds = AttentionBounds(options_, scale_).with_mod(error_, gain_);
    TestOutput& output = *std::ranges::find(test_.outputs, buffer, &TestOutput::buffer);
    output.rows->sources[index] = static_cast<i32>(output.expected.size() / values.size());
    for (const double value : values) {
      const double tolerance = bound(bounds, value);
      output.expected.push_back(value);
      output.tolerance.push_back(
          error_ < 0.1 && std::abs(value) + tolerance < kLargest ? tolerance : kUnchecked);
    }
  }

  void add_output(i64 sequence, i64 head, i64 query) {
    error_ = gain_ = 0;
    double lse = evaluate_({sequence, head}, 0).sink;
    Row mean(columns_);
    AttentionBounds::Weights weights{lse > -HUGE_VAL ? 1 : 0, 1};
    for (i64 key = 0; key < lengths_.cols; ++key) {
      const auto own = score(sequence, head, query, key);
      if (!own) continue;
      const double joint =
          std::max(lse, own->score) + std::log1p(std::exp(-std::abs(lse - own->score)));
      const double share = std::exp(own->score - joint);
      const Row value = row(A::kV, sequence, head / group_, key);
      for (i64 i = 0; i < columns_; ++i) mean[i] += share * (value[i] - mean[i]);
      lse = joint;
      ++weights.terms;
    }
    const i64 index = (sequence * options_.heads + head) * lengths_.rows + query;
    expect(A::kO, index, mean, [&](auto& bounds, double x) { return bounds.of_mean(weights, x); });
    expect(A::kLse, index, {lse},
           [&](auto& bounds, double) { return bounds.of_lse(weights.terms); });
  }

  // O and the log-sum-exp are those without the mod, and a weight is at most 1.
  void add_gradient(A::Buffer buffer, i64 sequence, i64 own_head, i64 token) {
    error_ = gain_ = 0;
    const bool of_keys = buffer != A::kDq;
    Row sum(columns_);
    AttentionBounds::Weights weights;
    for (i64 n = 0; n < (of_keys ? group_ * lengths_.rows : lengths_.cols); ++n) {
      const i64 head = of_keys ? own_head * group_ + n % group_ : own_head;
      const i64 query = of_keys ? n / group_ : token;
      const i64 key = of_keys ? token : n;
      const auto own = score(sequence, head, query, key);
      if (!own) continue;
      const double lse = element(A::kLse, lse_dtype(options_.dtype),
                                 (sequence * options_.heads + head) * lengths_.rows + query);
      const double weight = std::exp(std::min(own->score - lse, 0.0));
      const Row d_o = row(A::kDo, sequence, head, query);
      const double slope =
          weight * (dot(d_o, row(A::kV, sequence, head / group_, key), options_.size_of_values()) -
                    dot(d_o, row(A::kO, sequence, head, query), options_.size_of_values()));
      const double factor = buffer == A::kDv ? weight : scale_ * slope * own->slope;
      const Row other = buffer == A::kDv ? d_o
                        : of_keys        ? row(A::kQ, sequence, head, query)
                                         : row(A::kK, sequence, head / group_, key);
      for (i64 i = 0; i < columns_; ++i) sum[i] += factor * other[i];
      ++weights.terms;
      weights.mass += weight;
      weights.magnitude += std::abs(slope);
    }
    const i64 index = of_keys ? (sequence * options_.key_heads + own_head) * lengths_.cols
                              : (sequence * options_.heads + own_head) * lengths_.rows;
    expect(buffer, index + token, sum, [&](auto& bounds, double x) {
      return buffer == A::kDv ? bounds.of_mean(weights, x) : bounds.of_gradient(weights, x);
    });
  }

  const Attention& operation_;
  const AttentionParameters& options_;
  TestCase& test_;
  const decltype(Call::scalars)& scalars_ = test_.call.scalars;
  const Shape lengths_{scalars_[A::kQueries], scalars_[A::kKeys]};
  const CausalWindow window_{options_, lengths_};
  const double scale_ = std::bit_cast<double>(scalars_[A::kScale]);
  const i64 group_ = options_.heads / options_.key_heads;
  decltype(Call::buffers) buffers_{};
  std::array<ByteView, std::tuple_size_v<decltype(buffers_)>> patterns_;
  ModEvaluator evaluate_{operation_.mod(), options_.dtype,
                         std::span(buffers_).subspan(A::kModTensors),
                         std::span(scalars_).subspan(A::kModWords)};
  i64 columns_ = 0;
  double error_ = 0;  // of the present row's scores
  double gain_ = 0;
};

}  // namespace

void apply_mod(const Attention& operation, TestCase& test) {
  add_operands(operation.mod(), test);
  Samples(operation, test).add();
}

}  // namespace maskforge
