// A selection's test case. It checks a sample of the lists, and of those, only the ones that no
// rounding could change.
#include <bit>
#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "problem/ops/causal_window.h"
#include "problem/ops/selection/selection.h"
#include "problem/reference/reference.h"

namespace maskforge {
namespace {

using A = Attention;

constexpr i64 kPeriod = 1021;  // tokens. It is prime, so that no two of so many blocks are alike
constexpr i64 kSamples = 48;
constexpr double kScale = 4;          // which spreads the weights
constexpr double kCloseScore = 1e-6;  // for each element of a head
constexpr double kCloseShare = 1e-3;

// The queries or the keys. Every second sequence has padding on both sides.
class Tokens {
 public:
  Tokens(const SelectionParameters& options, i64 heads, i64 tokens, Random& seeds)
      : size_(options.head_size),
        heads_(heads),
        tokens_(tokens),
        pattern_(random_elements(options.dtype, kPeriod * size_, 1, seeds)),
        values_(kPeriod * size_) {
    convert_elements(options.dtype, pattern_.data(), DType::f64, values_.data(), kPeriod * size_);
  }

  i64 start(i64 sequence) const { return sequence % 2 * tokens_ / 5; }
  i64 length(i64 sequence) const { return tokens_ - 2 * start(sequence); }

  std::vector<double> mean(i64 sequence, i64 head, Range own) const {
    std::vector<double> sums(size_);
    const i64 first = (sequence * heads_ + head) * tokens_ + start(sequence);
    for (i64 token = own.begin; token < own.end; ++token) {
      const double* const row = &values_[(first + token) % kPeriod * size_];
      for (i64 i = 0; i < size_; ++i) sums[i] += row[i];
    }
    for (double& sum : sums) sum /= static_cast<double>(own.end - own.begin);
    return sums;
  }

  void add_to(TestCase& test, A::Buffer tensor, A::Buffer starts, A::Buffer lengths) const {
    const i64 sequences = test.call.scalars[A::kSequences];
    const i64 row_bytes = std::ssize(pattern_) / kPeriod;
    test.inputs.push_back({tensor, pattern_, sequences * heads_ * tokens_ * row_bytes});
    std::ranges::copy(std::array{heads_ * tokens_ * size_, tokens_ * size_, size_},
                      &test.call.scalars[A::stride_slot(tensor, A::kSequence)]);
    const auto add_integers = [&](A::Buffer buffer, i64 even, i64 odd) {
      const auto bytes = std::bit_cast<std::array<std::uint8_t, 8>>(
          std::array{static_cast<i32>(even), static_cast<i32>(odd)});
      test.inputs.push_back(
          {buffer, Bytes(bytes.begin(), bytes.end()), round_up(sequences, 2) * 4});
    };
    add_integers(starts, start(0), start(1));
    add_integers(lengths, length(0), length(1));
  }

 private:
  i64 size_;
  i64 heads_;
  i64 tokens_;
  Bytes pattern_;
  std::vector<double> values_;
};

struct Block {
  i64 column;
  double score;
  bool is_forced;
};

// Those of a list that the masking shows: the forced ones, and then the others by their scores.
std::vector<Block> ranked_blocks(const Selection& operation, const SelectionRule& rule,
                                 const Tokens& queries, const Tokens& keys, i64 list) {
  const SelectionParameters& options = operation.options();
  const auto [height, width] = operation.mask().block();
  const i64 rows = operation.mask().grid().rows;
  const i64 sequence = list / rows / options.heads;
  const i64 head = list / rows % options.heads;
  const Shape lengths{queries.length(sequence), keys.length(sequence)};
  if (list % rows * height >= lengths.rows) return {};
  const Range own = block_range(list % rows, height, lengths.rows);
  const std::vector<double> query = queries.mean(sequence, head, own);
  const CausalWindow window(operation.dense().options(), lengths);
  const i64 shift = options.align_first ? 0 : lengths.cols - lengths.rows;
  std::vector<Block> blocks;
  for (i64 column = 0; column * width < lengths.cols; ++column) {
    const Range theirs = block_range(column, width, lengths.cols);
    if (!window.shows_any(own, theirs)) continue;
    const std::vector<double> key = keys.mean(sequence, head / operation.group(), theirs);
    const bool is_local = rule.local > 0 && own.begin + shift < (column + rule.local) * width &&
                          own.end + shift > (column - rule.local + 1) * width;
    const bool has_text =
        rule.text_start && std::max(own.end + shift, theirs.end) > rule.text_start;
    blocks.push_back({column,
                      kScale * std::inner_product(query.begin(), query.end(), key.begin(), 0.0),
                      is_local || has_text || column < rule.first});
  }
  std::ranges::sort(blocks, std::greater(),
                    [](const Block& block) { return std::pair(block.is_forced, block.score); });
  return blocks;
}

// In ascending order, or none if rounding may decide.
std::optional<std::vector<double>> kept_columns(const std::vector<Block>& blocks,
                                                const SelectionRule& rule, int head_size) {
  double total = 0;
  for (const Block& block : blocks) total += std::exp(block.score);
  std::vector<double> kept;
  double share = 0;
  for (const Block& block : blocks) {
    const bool by_share = rule.share > 0 && rule.share < 1 && !block.is_forced;
    if (by_share && std::abs(share - rule.share) < kCloseShare) return std::nullopt;
    const bool is_full = rule.count > 0 && std::ssize(kept) >= rule.count && !block.is_forced;
    if (is_full || (by_share && share >= rule.share)) {
      const bool is_close = !kept.empty() && !blocks[kept.size() - 1].is_forced &&
                            blocks[kept.size() - 1].score - block.score < kCloseScore * head_size;
      if (is_close) return std::nullopt;
      break;
    }
    kept.push_back(static_cast<double>(block.column));
    share += std::exp(block.score) / total;
  }
  std::ranges::sort(kept);
  return kept;
}

// Its pattern's first row stands for all lists that are not checked.
TestOutput unchecked_lists(A::Buffer buffer, i64 lists, i64 pitch) {
  return {.buffer = buffer,
          .expected = std::vector<double>(pitch),
          .tolerance = std::vector<double>(pitch, -1),
          .elements = lists * pitch,
          .rows = {{pitch, pitch, std::vector<i32>(lists)}},
          .is_i32 = true};
}

void expect_list(TestOutput& output, i64 list, std::vector<double> entries) {
  TestOutput::Rows& rows = output.rows.value();
  entries.resize(rows.length, -1);
  rows.sources[list] = static_cast<i32>(std::ssize(output.expected) / rows.length);
  output.expected.insert(output.expected.end(), entries.begin(), entries.end());
  output.tolerance.resize(output.expected.size(), 0);
}

}  // namespace

TestCase Selection::test_case(i64 batch) const {
  return test_case(batch, {.count = ceil_div(mask().grid().cols, 8) + 2});
}

TestCase Selection::test_case(i64 batch, const SelectionRule& rule) const {
  const Shape shape = mask().shape();
  Call given;
  given.scalars[A::kSequences] = batch;
  given.scalars[A::kQueries] = shape.rows;
  given.scalars[A::kKeys] = shape.cols;
  put_rule(given, rule);
  TestCase test{sizes(given)};
  add_rule(test.call, given);
  auto& scalars = test.call.scalars;
  scalars[A::kScale] = std::bit_cast<i64>(kScale);
  scalars[A::kListPitch] = pitch(given, shape.cols);
  scalars[kListRows] = mask().grid().rows;
  const i64 lists = scalars[kLists] = batch * options_.heads * scalars[kListRows];

  Random seeds(0);
  const Tokens queries(options_, options_.heads, shape.rows, seeds);
  const Tokens keys(options_, options_.key_heads, shape.cols, seeds);
  queries.add_to(test, A::kQ, A::kQueryStarts, A::kQueryLengths);
  keys.add_to(test, A::kK, A::kKeyStarts, A::kKeyLengths);
  test.outputs = {unchecked_lists(A::kCounts, lists, 1),
                  unchecked_lists(A::kIndices, lists, scalars[A::kListPitch])};
  for (i64 sample = 0; sample < std::min(lists, kSamples); ++sample) {
    const i64 list = lists <= kSamples ? sample : seeds.below(lists);
    const auto kept =
        kept_columns(ranked_blocks(*this, rule, queries, keys, list), rule, options_.head_size);
    if (!kept) continue;
    expect_list(test.outputs[0], list, {static_cast<double>(kept->size())});
    expect_list(test.outputs[1], list, *kept);
  }
  return test;
}

}  // namespace maskforge
