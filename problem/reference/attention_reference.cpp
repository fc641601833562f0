// The tuner's test case. Queries and keys fall in a few classes, whose rows repeat a few columns. A
// result then follows from how many keys of each class a query sees, at a cost that does not grow
// with their number. Each granule of keys starts at a random class, and each granule of dO has a
// random sign, so a missed or a wrong block changes the results. All heads hold the same data.
#include <bit>
#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "problem/mask/transposed.h"
#include "problem/ops/causal_window.h"
#include "problem/reference/attention_bounds.h"
#include "problem/reference/attention_samples.h"
#include "problem/reference/reference.h"

namespace maskforge {
namespace {

using A = Attention;
using Weights = AttentionBounds::Weights;

constexpr i64 kQueryClasses = kDistinctTokens;
constexpr i64 kKeyClasses = 251;
constexpr i64 kColumns = 7;
constexpr i64 kPagedPeriod = 4096;  // tokens, after which the pages repeat
constexpr double kScoreDeviation = 2.5;

using Row = std::array<double, kColumns>;

double rounded(DType dtype, double value) {
  double bits = 0;
  store_element(dtype, &bits, 0, value);
  return load_element(dtype, &bits, 0);
}

void add_scaled(Row& sum, double factor, const Row& row) {
  for (i64 i = 0; i < kColumns; ++i) sum[i] += factor * row[i];
}

// Sizes are near the bound of 1 that the tolerances assume.
std::vector<Row> random_rows(DType dtype, i64 count, Random& random) {
  std::vector<Row> rows(count);
  for (Row& row : rows) {
    for (double& value : row) {
      const double drawn = random.symmetric();
      value = rounded(dtype, (drawn + std::copysign(1.0, drawn)) / 2);
    }
  }
  return rows;
}

// Sums over the columns that each of some rows sees. They share a block row, and `is_transposed`
// says that they are keys. Calls add(sums, column), and then take(row, sums).
template <class Sums, class Add, class Take>
void sum_visible(const Mask& mask, i64 block_row, Range rows, const CausalWindow& window,
                 bool is_transposed, const Add& add, const Take& take) {
  Sums common{};
  std::vector<i64> cut;
  for (const i64 block_col : mask.columns(block_row)) {
    const Range block = block_range(block_col, mask.block().cols, mask.shape().cols);
    for (i64 first = block.begin; first < block.end; first += A::kGranule) {
      const Range cols{first, std::min(first + A::kGranule, block.end)};
      const Range queries = is_transposed ? cols : rows;
      const Range keys = is_transposed ? rows : cols;
      if (window.shows_all(queries, keys)) {
        for (i64 col = cols.begin; col < cols.end; ++col) add(common, col);
      } else if (window.shows_any(queries, keys)) {
        for (i64 col = cols.begin; col < cols.end; ++col) cut.push_back(col);
      }
    }
  }
  for (i64 row = rows.begin; row < rows.end; ++row) {
    Sums sums = common;
    for (const i64 col : cut) {
      if (is_transposed ? window.shows(col, row) : window.shows(row, col)) add(sums, col);
    }
    take(row, sums);
  }
}

// Calls visit(block row, rows), on several cores, for pieces that each lie in one block row.
template <class Visit>
void for_each_piece(const Mask& mask, const Visit& visit) {
  const i64 side = std::gcd(mask.block().rows, i64{128});
  const i64 rows = mask.shape().rows;
  share_out(ceil_div(rows, side), rows * kKeyClasses, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; ++i)
      visit(i * side / mask.block().rows, block_range(i, side, rows));
  });
}

class Reference {
 public:
  Reference(const Attention& operation, i64 batch);

  TestCase test_case() &&;

 private:
  struct Query {
    Row o{};  // in the backward pass, as it is stored
    Row dq{};
    double total = 0;  // of its keys' exponentials
    double delta = 0;  // dO times O
    Weights weights;
  };
  struct Key {
    Row dk{};
    Row dv{};
    Weights weights;
  };

  bool is(AttentionPass pass) const { return operation_.pass() == pass; }
  double dot(A::Buffer like, const Row& a, const Row& b) const;
  void draw_keys();
  Query attend(i64 query, const std::array<i32, kKeyClasses>& counts) const;
  void attend(const Mask& mask, std::span<Query> queries) const;
  void add_gradients(const Mask& mask, std::span<const Query> queries, double heads,
                     std::span<Key> keys) const;

  // Which of `distinct` runs of `length` rows each row of `heads` heads is.
  static std::vector<i32> sources(i64 distinct, i64 heads, i64 length);
  void add_input(A::Buffer buffer, i64 rows, i64 all, const std::function<Row(i64)>& row);
  template <class Result, class Bound>
  void add_output(A::Buffer buffer, const std::vector<Result>& results, Row Result::*row,
                  const Bound& bound);
  void add_integers(A::Buffer buffer, const std::vector<i32>& values);
  bool is_full(i64 mask, i64 block_row, i64 block_col) const {
    return options_.full_lists && !is_partial_in_test(masks_[mask], block_row, block_col);
  }
  void add_lists(bool of_full);
  void add_transposed_lists(const std::vector<Mask>& transposes, bool of_full);
  void add_sizes();
  void add_keys();
  void add_lse(const std::vector<Query>& queries);
  void add_backward(const std::vector<Query>& queries);

  const Attention& operation_;
  const AttentionParameters& options_;
  std::vector<Mask> masks_;
  i64 batch_;
  Shape lengths_;
  CausalWindow window_;
  Random random_{1};
  double scale_ = 0;
  std::vector<Row> q_, k_, v_, do_;
  std::vector<double> exponentials_, do_times_v_;  // by the classes of query and key
  std::vector<double> signs_;                      // of dO, by granule
  std::vector<std::uint8_t> stored_classes_;       // of the keys in memory
  std::vector<std::uint8_t> classes_;              // of a sequence's keys
  std::vector<i32> pages_;                         // of the first sequence
  TestCase test_;
};

Reference::Reference(const Attention& operation, i64 batch)
    : operation_(operation),
      options_(operation.options()),
      masks_(operation.masks()),
      batch_(std::min(batch, A::kMaxSequences)),
      lengths_{is(AttentionPass::decode) ? options_.queries : masks_[0].shape().rows,
               masks_[0].shape().cols},
      window_(options_, lengths_),
      q_(random_rows(options_.dtype, kQueryClasses, random_)),
      k_(random_rows(options_.dtype, kKeyClasses, random_)),
      v_(random_rows(options_.dtype, kKeyClasses, random_)),
      do_(random_rows(options_.dtype, kQueryClasses, random_)) {
  constexpr double kMeanSquare = 7.0 / 12;
  Row repeats{};  // how often each column occurs
  for (i64 i = 0; i < options_.head_size; ++i) ++repeats[i % kColumns];
  scale_ = kScoreDeviation / kMeanSquare /
           std::sqrt(std::inner_product(repeats.begin(), repeats.end(), repeats.begin(), 0.0));
  for (i64 query = 0; query < kQueryClasses; ++query) {
    for (i64 key = 0; key < kKeyClasses; ++key) {
      exponentials_.push_back(std::exp(scale_ * dot(A::kK, q_[query], k_[key])));
      do_times_v_.push_back(dot(A::kV, do_[query], v_[key]));
    }
  }
  for (i64 i = 0; i < lengths_.rows; i += A::kGranule)
    signs_.push_back(random_.below(2) == 0 ? 1 : -1);
  draw_keys();
}

double Reference::dot(A::Buffer like, const Row& a, const Row& b) const {
  double sum = 0;
  for (i64 i = 0; i < kColumns; ++i)
    sum += static_cast<double>(ceil_div(operation_.row_size(like) - i, kColumns)) * a[i] * b[i];
  return sum;
}

// Each sequence has a whole number of periods of pages, in the same shuffled order.
void Reference::draw_keys() {
  const i64 page = options_.page_size;
  const i64 stored = is(AttentionPass::decode)
                         ? round_up(std::min(lengths_.cols, kPagedPeriod), page)
                         : lengths_.cols;
  for (i64 key = 0, offset = 0; key < stored; ++key) {
    if (key % A::kGranule == 0) offset = random_.below(kKeyClasses);
    stored_classes_.push_back((key + offset) % kKeyClasses);
  }
  classes_ = stored_classes_;
  if (!is(AttentionPass::decode)) return;
  pages_.resize(round_up(lengths_.cols, stored) / page);
  std::iota(pages_.begin(), pages_.end(), 0);
  for (i64 i = std::ssize(pages_); i > 1; --i) std::swap(pages_[i - 1], pages_[random_.below(i)]);
  classes_.resize(lengths_.cols);
  for (i64 key = 0; key < lengths_.cols; ++key)
    classes_[key] = stored_classes_[(pages_[key / page] * page + key % page) % stored];
}

Reference::Query Reference::attend(i64 query, const std::array<i32, kKeyClasses>& counts) const {
  const i64 own = query % kQueryClasses;
  const double* const exponentials = &exponentials_[own * kKeyClasses];
  Query result;
  Row sum{};
  for (i64 key = 0; key < kKeyClasses; ++key) {
    result.weights.terms += counts[key];
    result.total += counts[key] * exponentials[key];
    add_scaled(sum, counts[key] * exponentials[key], v_[key]);
  }
  if (result.weights.terms == 0) return result;
  result.weights.mass = 1;
  add_scaled(result.o, 1 / result.total, sum);
  if (!is(AttentionPass::backward)) return result;

  for (double& value : result.o) value = rounded(options_.dtype, value);
  const double sign = signs_[query / A::kGranule];
  result.delta = sign * dot(A::kV, do_[own], result.o);
  sum = {};
  for (i64 key = 0; key < kKeyClasses; ++key) {
    const double ds = counts[key] * exponentials[key] *
                      (sign * do_times_v_[own * kKeyClasses + key] - result.delta);
    result.weights.magnitude += std::abs(ds);
    add_scaled(sum, ds, k_[key]);
  }
  result.weights.magnitude /= result.total;
  add_scaled(result.dq, scale_ / result.total, sum);
  return result;
}

void Reference::attend(const Mask& mask, std::span<Query> queries) const {
  using Counts = std::array<i32, kKeyClasses>;
  const auto visit = [&](i64 block_row, Range rows) {
    sum_visible<Counts>(
        mask, block_row, rows, window_, false,
        [&](Counts& counts, i64 key) { ++counts[classes_[key]]; },
        [&](i64 query, const Counts& counts) { queries[query] = attend(query, counts); });
  };
  if (!is(AttentionPass::decode)) return for_each_piece(mask, visit);
  for (i64 query = 0; query < lengths_.rows; ++query)
    visit(decoding_row(mask, window_.position(query)) / mask.block().rows, {query, query + 1});
}

// `mask` is transposed, and `heads` heads have it.
void Reference::add_gradients(const Mask& mask, std::span<const Query> queries, double heads,
                              std::span<Key> keys) const {
  // Over the queries of a class, each divided by its total.
  struct Shares {
    double one = 0;
    double sign = 0;
    double delta = 0;
    double delta_size = 0;
    i64 queries = 0;
  };
  using Sums = std::array<Shares, kQueryClasses>;
  const auto add = [&](Sums& sums, i64 query) {
    Shares& shares = sums[query % kQueryClasses];
    const double share = heads / queries[query].total;
    shares.one += share;
    shares.sign += share * signs_[query / A::kGranule];
    shares.delta += share * queries[query].delta;
    shares.delta_size += share * std::abs(queries[query].delta);
    shares.queries += static_cast<i64>(heads);
  };
  const auto take = [&](i64 index, const Sums& sums) {
    Key& key = keys[index];
    for (i64 query = 0; query < kQueryClasses; ++query) {
      const Shares& shares = sums[query];
      const double exponential = exponentials_[query * kKeyClasses + classes_[index]];
      const double dp = do_times_v_[query * kKeyClasses + classes_[index]];
      add_scaled(key.dv, exponential * shares.sign, do_[query]);
      add_scaled(key.dk, scale_ * exponential * (dp * shares.sign - shares.delta), q_[query]);
      key.weights.terms += shares.queries;
      key.weights.mass += exponential * shares.one;
      key.weights.magnitude += exponential * (std::abs(dp) * shares.one + shares.delta_size);
    }
  };
  for_each_piece(mask, [&](i64 block_row, Range rows) {
    sum_visible<Sums>(mask, block_row, rows, window_, true, add, take);
  });
}

std::vector<i32> Reference::sources(i64 distinct, i64 heads, i64 length) {
  std::vector<i32> rows(distinct == 1 ? length : heads * length);
  for (i64 i = 0; i < std::ssize(rows); ++i)
    rows[i] = static_cast<i32>(i / length * distinct / heads * length + i % length);
  return rows;
}

void Reference::add_input(A::Buffer buffer, i64 rows, i64 all, const std::function<Row(i64)>& row) {
  const i64 size = size_of(options_.dtype);
  const i64 row_bytes = operation_.row_size(buffer) * size;
  Bytes pattern(rows * row_bytes);
  for (i64 i = 0; i < rows; ++i) {
    std::uint8_t* const to = &pattern[i * row_bytes];
    const Row values = row(i);
    for (i64 j = 0; j < std::min<i64>(kColumns, operation_.row_size(buffer)); ++j)
      store_element(options_.dtype, to, j, values[j]);
    for (i64 done = kColumns * size; done < row_bytes; done *= 2)
      std::copy_n(to, std::min(done, row_bytes - done), to + done);
  }
  test_.inputs.push_back({buffer, std::move(pattern), all * row_bytes});
}

template <class Result, class Bound>
void Reference::add_output(A::Buffer buffer, const std::vector<Result>& results, Row Result::*row,
                           const Bound& bound) {
  constexpr bool kOfKeys = std::is_same_v<Result, Key>;
  const i64 heads = kOfKeys ? options_.key_heads : options_.heads;
  const i64 length = kOfKeys ? lengths_.cols : lengths_.rows;
  const AttentionBounds bounds(options_, scale_);
  TestOutput output{
      buffer, options_.dtype, {}, {}, batch_ * heads * length * operation_.row_size(buffer)};
  for (const Result& result : results) {
    for (const double value : result.*row) {
      output.expected.push_back(value);
      output.tolerance.push_back((bounds.*bound)(result.weights, value));
    }
  }
  output.rows = {operation_.row_size(buffer), kColumns,
                 sources(std::ssize(results) / length, heads, length)};
  test_.outputs.push_back(std::move(output));
}

void Reference::add_integers(A::Buffer buffer, const std::vector<i32>& values) {
  const ByteView bytes = bytes_of(values);
  test_.inputs.push_back({buffer, {bytes.begin(), bytes.end()}, std::ssize(bytes)});
}

void Reference::add_lists(bool of_full) {
  i64 pitch = 1;
  for (const Mask& mask : masks_) {
    for (i64 row = 0; row < mask.grid().rows; ++row)
      pitch = std::max<i64>(pitch, std::ssize(mask.columns(row)));
  }
  const i64 rows = masks_[0].grid().rows;
  std::vector<i32> counts(masks_.size() * rows);
  std::vector<i32> lists(counts.size() * pitch);
  for (i64 i = 0; i < std::ssize(counts); ++i) {
    for (const i32 col : masks_[i / rows].columns(i % rows)) {
      if (is_full(i / rows, i % rows, col) == of_full) lists[i * pitch + counts[i]++] = col;
    }
  }
  const A::Lists slots = A::lists(false, of_full);
  add_integers(slots.bounds, counts);
  add_integers(slots.indices, lists);
  test_.call.scalars[A::kListSequences] = 1;
  test_.call.scalars[slots.capacity] = pitch;
}

void Reference::add_transposed_lists(const std::vector<Mask>& transposes, bool of_full) {
  std::vector<i32> starts{0};
  std::vector<i32> lists;
  for (i64 i = 0; i < std::ssize(transposes); ++i) {
    for (i64 col = 0; col < transposes[i].grid().rows; ++col) {
      for (const i32 row : transposes[i].columns(col)) {
        if (is_full(i, row, col) == of_full) lists.push_back(row);
      }
      starts.push_back(static_cast<i32>(lists.size()));
    }
  }
  if (lists.empty()) lists.push_back(0);
  const A::Lists slots = A::lists(true, of_full);
  add_integers(slots.bounds, starts);
  add_integers(slots.indices, lists);
  test_.call.scalars[slots.capacity] = std::ssize(lists);
}

void Reference::add_sizes() {
  auto& scalars = test_.call.scalars;
  for (const A::Buffer tensor : {A::kQ, A::kK, A::kV, A::kO, A::kDo, A::kDq, A::kDk, A::kDv}) {
    if (tensor > A::kO && !is(AttentionPass::backward)) break;
    const i64 size = operation_.row_size(tensor);
    const bool of_keys = tensor == A::kK || tensor == A::kV || tensor >= A::kDk;
    const bool paged = of_keys && is(AttentionPass::decode);
    const i64 heads = of_keys ? options_.key_heads : options_.heads;
    const i64 tokens = paged ? options_.page_size : of_keys ? lengths_.cols : lengths_.rows;
    scalars[A::stride_slot(tensor, A::kSequence)] = heads * tokens * size;
    scalars[A::stride_slot(tensor, A::kHead)] = paged ? size : tokens * size;
    scalars[A::stride_slot(tensor, A::kToken)] = paged ? heads * size : size;
  }
  scalars[A::kSequences] = batch_;
  scalars[A::kQueries] = lengths_.rows;
  scalars[A::kKeys] = lengths_.cols;
  scalars[A::kQueryTokens] = batch_ * lengths_.rows;
  scalars[A::kKeyTokens] = batch_ * lengths_.cols;
  scalars[A::kScale] = std::bit_cast<i64>(scale_);
  scalars[A::kScratchTokens] = A::scratch_tokens(batch_ * lengths_.rows, batch_);
}

void Reference::add_keys() {
  const bool paged = is(AttentionPass::decode);
  const i64 repeats = paged ? options_.key_heads : 1;
  const i64 pages = std::ssize(pages_);
  const i64 all =
      batch_ * options_.key_heads * (paged ? pages * options_.page_size : lengths_.cols);
  const i64 rows = std::ssize(stored_classes_) * repeats;
  add_input(A::kK, rows, all, [&](i64 i) { return k_[stored_classes_[i / repeats]]; });
  add_input(A::kV, rows, all, [&](i64 i) { return v_[stored_classes_[i / repeats]]; });
  if (!paged) return;
  const i64 pitch = ceil_div(lengths_.cols, options_.page_size);
  std::vector<i32> table(batch_ * pitch);
  for (i64 i = 0; i < std::ssize(table); ++i)
    table[i] = static_cast<i32>(i / pitch * pages + pages_[i % pitch]);
  add_integers(A::kPageTable, table);
  add_integers(A::kKeyLengths, std::vector(batch_, static_cast<i32>(lengths_.cols)));
  test_.call.scalars[A::kPages] = batch_ * pages;
  test_.call.scalars[A::kPageTablePitch] = pitch;
}

void Reference::add_lse(const std::vector<Query>& queries) {
  const AttentionBounds bounds(options_, scale_);
  TestOutput lse{
      A::kLse, lse_dtype(options_.dtype), {}, {}, batch_ * options_.heads * lengths_.rows};
  for (const i32 source : sources(std::ssize(masks_), options_.heads, lengths_.rows)) {
    lse.expected.push_back(std::log(queries[source].total));
    lse.tolerance.push_back(bounds.of_lse(queries[source].weights.terms));
  }
  if (!is(AttentionPass::backward)) return test_.outputs.push_back(std::move(lse));
  Bytes pattern(lse.expected.size() * size_of(lse.dtype));
  for (i64 i = 0; i < std::ssize(lse.expected); ++i)
    store_element(lse.dtype, pattern.data(), i, lse.expected[i]);
  test_.inputs.push_back({A::kLse, std::move(pattern), lse.bytes()});
}

void Reference::add_backward(const std::vector<Query>& queries) {
  const auto [rows, cols] = lengths_;
  const i64 all = batch_ * options_.heads * rows;
  const std::vector<i32> order = sources(std::ssize(masks_), options_.heads, rows);
  add_input(A::kO, std::ssize(order), all, [&](i64 i) { return queries[order[i]].o; });
  add_input(A::kDo, rows, all, [&](i64 i) {
    Row row{};
    add_scaled(row, signs_[i / A::kGranule], do_[i % kQueryClasses]);
    return row;
  });

  const i64 groups = std::min<i64>(std::ssize(masks_), options_.key_heads);
  const int heads = std::min(operation_.heads_per_mask(), options_.heads / options_.key_heads);
  std::vector<Key> keys(groups * cols);
  std::vector<Mask> transposes;
  for (i64 i = 0; i < std::ssize(masks_); ++i) {
    transposes.push_back(transposed(masks_[i]).mask);
    add_gradients(transposes.back(), std::span(queries).subspan(i * rows, rows), heads,
                  std::span(keys).subspan(i * groups / std::ssize(masks_) * cols, cols));
  }
  if (options_.source == MaskSource::device) add_transposed_lists(transposes, false);
  if (options_.full_lists) add_transposed_lists(transposes, true);
  add_output(A::kDq, queries, &Query::dq, &AttentionBounds::of_gradient);
  add_output(A::kDk, keys, &Key::dk, &AttentionBounds::of_gradient);
  add_output(A::kDv, keys, &Key::dv, &AttentionBounds::of_mean);
}

TestCase Reference::test_case() && {
  const i64 rows = lengths_.rows;
  std::vector<Query> queries(masks_.size() * rows);
  for (i64 i = 0; i < std::ssize(masks_); ++i) {
    const std::span own = std::span(queries).subspan(i * rows, rows);
    if (i > 0 && masks_[i].hash() == masks_[i - 1].hash()) {
      std::copy_n(&queries[(i - 1) * rows], rows, own.begin());
    } else {
      attend(masks_[i], own);
    }
  }
  add_sizes();
  add_input(A::kQ, rows, batch_ * options_.heads * rows,
            [&](i64 i) { return q_[i % kQueryClasses]; });
  add_keys();
  if (options_.source == MaskSource::device) add_lists(false);
  if (options_.full_lists) add_lists(true);
  if (is(AttentionPass::backward)) {
    add_backward(queries);
  } else {
    add_output(A::kO, queries, &Query::o, &AttentionBounds::of_mean);
  }
  add_lse(queries);
  if (!options_.mod.empty()) apply_mod(operation_, test_);
  return std::move(test_);
}

}  // namespace

TestCase Attention::test_case(i64 batch) const { return Reference(*this, batch).test_case(); }

}  // namespace maskforge
