// One random call of an attention pass, and its true results by plain loops.
#include <bit>
#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "problem/mask/transposed.h"
#include "problem/ops/causal_window.h"
#include "problem/reference/attention_bounds.h"
#include "problem/reference/mod_evaluator.h"
#include "support/attention.h"

namespace maskforge::test {
namespace {

using A = Attention;
using Weights = AttentionBounds::Weights;

constexpr i64 kMargin = 1024;  // bytes around each buffer

void shuffle(std::span<i32> values, Random& random) {
  for (i64 i = std::ssize(values); i > 1; --i) std::swap(values[i - 1], values[random.below(i)]);
}

double dot(const double* a, const double* b, i64 size) {
  std::array<double, 4> sums{};
  i64 i = 0;
  for (; i + 4 <= size; i += 4) {
    for (i64 j = 0; j < 4; ++j) sums[j] += a[i + j] * b[i + j];
  }
  for (; i < size; ++i) sums[0] += a[i] * b[i];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

void add_scaled(double* __restrict sum, double factor, const double* __restrict row, i64 size) {
  for (i64 i = 0; i < size; ++i) sum[i] += factor * row[i];
}

// A buffer on the host. An element that stays NaN is padding.
struct Tensor {
  DType dtype = DType::f32;
  std::array<i64, 3> strides{};
  std::vector<double> values;
  std::vector<double> tolerances;  // of an output; NaN where the output must be NaN
  bool is_output = false;

  i64 at(i64 sequence, i64 head, i64 token) const {
    return sequence * strides[0] + head * strides[1] + token * strides[2];
  }

  void round(i64 index, double value) {
    double bits = 0;
    store_element(dtype, &bits, 0, value);
    values[index] = load_element(dtype, &bits, 0);
  }
};

// The queries or the keys of all sequences.
struct Side {
  i64 most = 0;
  i64 tokens = 0;
  std::vector<i32> lengths;
  std::vector<i32> starts;  // of each sequence
};

class RandomCall {
 public:
  RandomCall(const Device& device, const Attention& operation, Random& random);

  std::string error(const std::function<void(Call)>& launch);

 private:
  enum class Form { whole, padded, packed };

  bool is(AttentionPass pass) const { return operation_.pass() == pass; }
  Side draw_side(i64 limit, A::Buffer lengths);
  void draw_masks();
  std::vector<std::vector<i32>> shuffled_lists(bool is_transposed, bool of_full);
  bool is_full(i64 block_row, i64 block_col) const {
    return options_.full_lists && (block_row + block_col) % 3 == 1;
  }
  void draw_lists(bool of_full);
  void draw_transposed_lists(bool of_full);
  void draw_mod();
  void draw_pages();
  void lay_out(A::Buffer buffer, bool of_keys, bool is_output);
  void lay_out_lse(A::Buffer buffer, bool is_output);
  void fill(A::Buffer buffer, bool of_keys);

  // Where a row starts, or -1 for a key without a page.
  i64 row(A::Buffer buffer, i64 sequence, i64 head, i64 token) const;
  struct Scores {
    std::vector<i64> keys;  // that a query sees
    std::vector<ModEvaluator::Result> of_keys;
  };
  Scores scores(i64 sequence, i64 head, i64 query);
  void attend(i64 sequence, i64 head, i64 query, std::vector<Weights>& of_keys);
  void solve(i64 sequence, i64 key_head);
  void spoil_hidden_keys(i64 sequence);
  void expect_nan(i64 sequence);
  template <class Bound>
  void bound(A::Buffer buffer, i64 start, const Weights& weights, Bound which);

  void upload(A::Buffer buffer, ByteView bytes, std::uint8_t around);
  std::string output_error(A::Buffer buffer) const;

  const Device& device_;
  const Attention& operation_;
  const AttentionParameters& options_;
  Random& random_;
  i64 size_;  // of Q and K
  i64 value_size_ = options_.size_of_values();
  i64 sequences_;
  Form form_;
  double scale_;
  AttentionBounds bounds_;
  Call call_;
  std::vector<Memory> memory_;
  Side queries_, keys_;
  i64 too_long_ = -1;                     // a sequence, which only a GPU's kernels are given
  std::vector<std::vector<Mask>> masks_;  // for all sequences, or for each
  std::vector<i32> pages_;
  std::array<Tensor, A::kDlse + 1> tensors_;
  std::vector<Bytes> mod_tensors_;
  std::array<const void*, Mod::kMaxTensors> mod_pointers_{};
  ModEvaluator evaluate_{operation_.mod(), options_.dtype, mod_pointers_,
                         std::span(call_.scalars).subspan(A::kModWords)};
  double mod_error_ = 0;  // the most so far
  double mod_gain_ = 0;
};

RandomCall::RandomCall(const Device& device, const Attention& operation, Random& random)
    : device_(device),
      operation_(operation),
      options_(operation.options()),
      random_(random),
      size_(options_.head_size),
      sequences_(1 + random.below(3)),
      form_(pick(random,
                 {Form::whole, Form::padded,
                  is(AttentionPass::decode) || options_.starts ? Form::padded : Form::packed})),
      scale_(pick(random, {1.0, 5.0, 12.0}) / std::sqrt(static_cast<double>(size_))),
      bounds_(options_, scale_) {
  const Shape shape = operation.mask_of(0).shape();
  const bool backward = is(AttentionPass::backward);
  queries_ = draw_side(is(AttentionPass::decode) ? options_.queries : shape.rows, A::kQueryLengths);
  keys_ = draw_side(shape.cols, A::kKeyLengths);
  auto& scalars = call_.scalars;
  scalars[A::kSequences] = sequences_;
  scalars[A::kQueries] = queries_.most;
  scalars[A::kKeys] = keys_.most;
  scalars[A::kQueryTokens] = queries_.tokens;
  scalars[A::kKeyTokens] = keys_.tokens;
  scalars[A::kPacked] = form_ == Form::packed ? 1 : 0;
  scalars[A::kScale] = std::bit_cast<i64>(scale_);
  scalars[A::kScratchTokens] = A::scratch_tokens(queries_.tokens, sequences_);
  draw_masks();
  draw_mod();
  if (is(AttentionPass::decode)) draw_pages();
  fill(A::kQ, false);
  fill(A::kK, true);
  fill(A::kV, true);
  lay_out(A::kO, false, !backward);
  if (backward || random.below(2) == 0) lay_out_lse(A::kLse, !backward);
  if (backward) {
    fill(A::kDo, false);
    lay_out(A::kDq, false, true);
    lay_out(A::kDk, true, true);
    lay_out(A::kDv, true, true);
    if (random.below(2) == 0) lay_out_lse(A::kDlse, false);
  }
  for (i64 sequence = 0; sequence < sequences_; ++sequence) {
    if (sequence == too_long_) {
      expect_nan(sequence);
      continue;
    }
    for (i64 head = 0; head < options_.key_heads; ++head) solve(sequence, head);
    spoil_hidden_keys(sequence);
  }
}

Side RandomCall::draw_side(i64 limit, A::Buffer lengths) {
  Side side{random_.below(3) == 0 ? 1 + random_.below(limit) : limit};
  const bool varies = form_ == Form::packed || (form_ == Form::padded && random_.below(5) > 0);
  const bool is_gpu = !device_.target().is_cpu();
  const auto spare_tokens = [&] {
    return is_gpu && form_ == Form::packed ? pick(random_, {0, 0, 1, 37}) : 0;
  };
  side.starts = {spare_tokens()};
  std::vector<i32> given;
  for (i64 i = 0; i < sequences_; ++i) {
    const i64 any = 1 + random_.below(side.most);
    // Packed tensors have some rows.
    const i64 least = form_ == Form::packed && i + 1 == sequences_ ? any : 0;
    i64 length = varies ? pick(random_, {least, any, any, any, side.most, side.most}) : side.most;
    if (is_gpu && varies && too_long_ < 0 && random_.below(10) == 0) {
      too_long_ = i;
      length = side.most + pick(random_, {1, 150});
    }
    given.push_back(static_cast<i32>(length));
    side.lengths.push_back(
        static_cast<i32>(form_ == Form::packed ? length : std::min(length, side.most)));
    side.starts.push_back(form_ == Form::packed ? side.starts.back() + side.lengths.back() : 0);
  }
  if (options_.starts && random_.below(5) > 0) {
    for (i64 i = 0; i < sequences_; ++i) {
      if (!varies) side.lengths[i] = static_cast<i32>(random_.below(side.most + 1));
      const i64 spare = side.most - side.lengths[i];
      side.starts[i] = static_cast<i32>(varies ? random_.below(spare + 1) : spare);
    }
    upload(lengths == A::kKeyLengths ? A::kKeyStarts : A::kQueryStarts, bytes_of(side.starts),
           kGuard);
  }
  side.tokens =
      form_ == Form::packed ? side.starts.back() + spare_tokens() : sequences_ * side.most;
  if (varies) upload(lengths, bytes_of(form_ == Form::packed ? side.starts : given), kGuard);
  return side;
}

void RandomCall::draw_masks() {
  if (options_.source != MaskSource::device) return masks_.push_back(operation_.masks());
  masks_.resize(pick<i64>(random_, {1, sequences_}));
  for (auto& masks : masks_) masks = with_other_masks(operation_, random_)->masks();
  call_.scalars[A::kListSequences] = std::ssize(masks_);
  for (const bool of_full : {false, true}) {
    if (of_full && !options_.full_lists) break;
    draw_lists(of_full);
    if (is(AttentionPass::backward)) draw_transposed_lists(of_full);
  }
}

// The tensors are small, so that many indices lie outside them.
void RandomCall::draw_mod() {
  const std::span words = std::span(call_.scalars).subspan(A::kModWords);
  for (int i = 0; i < Mod::kMaxTensors; ++i) {
    const Mod::Operand& tensor = operation_.mod().tensors()[i];
    if (!tensor.is_used()) continue;
    i64 count = 1;
    for (int j = tensor.word; j < tensor.word + 2 * tensor.rank; j += 2) {
      words[j] = pick(random_, {1, 3, 8, 20, 20});
      words[j + 1] = count + random_.below(2);
      count = words[j] * words[j + 1];
    }
    const int size = Mod::bytes(tensor.stored);
    Bytes& bytes = mod_tensors_.emplace_back(count * size);
    for (i64 j = 0; j < count; ++j) {
      const i64 whole = random_.below(4) - 1;
      if (Mod::type_of(tensor.stored) == Mod::Type::real) {
        store_element(Mod::dtype_of(tensor.stored), bytes.data(), j, random_.symmetric());
      } else {
        std::copy_n(bytes_of(std::span(&whole, 1)).begin(), size, &bytes[j * size]);
      }
    }
    mod_pointers_[i] = bytes.data();
    upload(static_cast<A::Buffer>(A::kModTensors + i), bytes, kNan);
  }
  for (const Mod::Operand& number : operation_.mod().numbers()) {
    if (!number.is_used()) continue;
    words[number.word] = number.stored == Mod::Stored::f32
                             ? std::bit_cast<i64>(2 + random_.symmetric())
                             : 1 + random_.below(30);
  }
}

std::vector<std::vector<i32>> RandomCall::shuffled_lists(bool is_transposed, bool of_full) {
  std::vector<std::vector<i32>> lists;
  for (const auto& masks : masks_) {
    for (const Mask& given : masks) {
      const Mask mask = is_transposed ? transposed(given).mask : given;
      for (i64 i = 0; i < mask.grid().rows; ++i) {
        auto& list = lists.emplace_back(mask.columns(i).begin(), mask.columns(i).end());
        std::erase_if(list, [&](i32 other) { return is_full(i, other) != of_full; });
        shuffle(list, random_);
      }
    }
  }
  return lists;
}

void RandomCall::draw_lists(bool of_full) {
  const A::Lists slots = A::lists(false, of_full);
  std::vector<std::vector<i32>> lists = shuffled_lists(false, of_full);
  std::vector<i32> lengths(lists.size());
  std::ranges::transform(lists, lengths.begin(), std::ranges::ssize);
  const i64 pitch = std::max(1, std::ranges::max(lengths)) + random_.below(3);
  std::vector<i32> all;
  for (std::vector<i32>& list : lists) {
    list.resize(pitch, pick(random_, {0, -1, 1 << 30}));
    all.insert(all.end(), list.begin(), list.end());
  }
  call_.scalars[slots.capacity] = pitch;
  upload(slots.bounds, bytes_of(lengths), kGuard);
  upload(slots.indices, bytes_of(all), kGuard);
}

// The first start and the end may lie outside the entries, of which the last is out of range.
void RandomCall::draw_transposed_lists(bool of_full) {
  const A::Lists slots = A::lists(true, of_full);
  std::vector<i32> starts{pick(random_, {0, -5})};
  std::vector<i32> all;
  for (const std::vector<i32>& list : shuffled_lists(true, of_full)) {
    all.insert(all.end(), list.begin(), list.end());
    starts.push_back(static_cast<i32>(all.size()));
  }
  all.push_back(pick(random_, {-1, 1 << 30}));
  starts.back() += pick(random_, {0, 1 << 30});
  call_.scalars[slots.capacity] = std::ssize(all);
  upload(slots.bounds, bytes_of(starts), kGuard);
  upload(slots.indices, bytes_of(all), kGuard);
}

// Some pages are unused, and now and then a sequence lacks one.
void RandomCall::draw_pages() {
  const i64 pitch = ceil_div(keys_.most, options_.page_size) +
                    (keys_.most == operation_.mask_of(0).shape().cols ? random_.below(2) : 0);
  const auto count = static_cast<i32>(sequences_ * pitch + random_.below(3));
  pages_.resize(count);
  std::iota(pages_.begin(), pages_.end(), 0);
  shuffle(pages_, random_);
  pages_.resize(sequences_ * pitch);
  const bool has_holes = random_.below(4) == 0;
  for (i64 i = 0; i < std::ssize(pages_); ++i) {
    const bool is_used = i % pitch * options_.page_size < keys_.lengths[i / pitch];
    if (is_used ? has_holes && random_.below(4) == 0 : random_.below(2) == 0)
      pages_[i] = pick(random_, {-1, is_used ? -2 : count, is_used ? INT32_MIN : 1 << 30});
  }
  call_.scalars[A::kPages] = count;
  call_.scalars[A::kPageTablePitch] = pitch;
  upload(A::kPageTable, bytes_of(pages_), kGuard);
}

void RandomCall::lay_out(A::Buffer buffer, bool of_keys, bool is_output) {
  const bool paged = of_keys && is(AttentionPass::decode);
  const bool packed = form_ == Form::packed;
  const Side& side = of_keys ? keys_ : queries_;
  const i64 heads = of_keys ? options_.key_heads : options_.heads;
  const i64 tokens = paged ? options_.page_size : packed ? side.tokens : side.most;
  const i64 outer = paged ? call_.scalars[A::kPages] : packed ? 1 : sequences_;
  const i64 unit = device_.target().is_cpu() ? 1 : 16 / size_of(options_.dtype);
  const bool has_gaps = random_.below(3) == 0;
  const auto gap = [&] { return has_gaps ? unit * random_.below(4) : 0; };
  const bool heads_first = random_.below(2) == 0;
  const i64 inner = operation_.row_size(buffer) + gap();
  const i64 middle = inner * (heads_first ? tokens : heads) + gap();
  const i64 whole = middle * (heads_first ? heads : tokens) + gap();
  Tensor& tensor = tensors_[buffer];
  tensor = {options_.dtype,
            {packed ? 0 : whole, heads_first ? middle : inner, heads_first ? inner : middle},
            std::vector<double>(outer * whole, NAN),
            std::vector<double>(is_output ? outer * whole : 0),
            is_output};
  std::ranges::copy(tensor.strides, &call_.scalars[A::stride_slot(buffer, A::kSequence)]);
  for (i64 sequence = 0; is_output && sequence < outer; ++sequence) {
    for (i64 i = 0; i < heads * tokens; ++i)
      std::fill_n(&tensor.values[tensor.at(sequence, i / tokens, i % tokens)],
                  operation_.row_size(buffer), 0);
  }
}

void RandomCall::lay_out_lse(A::Buffer buffer, bool is_output) {
  const i64 count = options_.heads * queries_.tokens;
  const bool packed = form_ == Form::packed;
  tensors_[buffer] = {
      lse_dtype(options_.dtype),
      {packed ? 0 : options_.heads * queries_.most, packed ? queries_.tokens : queries_.most, 1},
      std::vector<double>(count, is_output ? -INFINITY : NAN),
      std::vector<double>(count),
      is_output};
}

void RandomCall::fill(A::Buffer buffer, bool of_keys) {
  lay_out(buffer, of_keys, false);
  for (i64 sequence = 0; sequence < sequences_; ++sequence) {
    for (i64 head = 0; head < (of_keys ? options_.key_heads : options_.heads); ++head) {
      for (i64 token = 0; token < (of_keys ? keys_ : queries_).lengths[sequence]; ++token) {
        const i64 start = row(buffer, sequence, head, token);
        for (i64 i = 0; start >= 0 && i < operation_.row_size(buffer); ++i)
          tensors_[buffer].round(start + i, random_.symmetric());
      }
    }
  }
}

i64 RandomCall::row(A::Buffer buffer, i64 sequence, i64 head, i64 token) const {
  const bool of_keys = buffer == A::kK || buffer == A::kV || buffer == A::kDk || buffer == A::kDv;
  const Tensor& tensor = tensors_[buffer];
  if (!of_keys || !is(AttentionPass::decode))
    return tensor.at(sequence, head, (of_keys ? keys_ : queries_).starts[sequence] + token);
  const i64 page =
      pages_[sequence * call_.scalars[A::kPageTablePitch] + token / options_.page_size];
  if (page < 0 || page >= call_.scalars[A::kPages]) return -1;
  return tensor.at(page, head, token % options_.page_size);
}

RandomCall::Scores RandomCall::scores(i64 sequence, i64 head, i64 query) {
  const Mask& mask = masks_[sequence % masks_.size()][head / operation_.heads_per_mask()];
  const i64 keys = keys_.lengths[sequence];
  const i64 position = options_.align_first ? query : query + keys - queries_.lengths[sequence];
  const i64 mask_row = is(AttentionPass::decode)
                           ? std::max<i64>(0, position - mask.shape().cols + mask.shape().rows)
                           : query;
  const i64 width = mask.block().cols;
  const i64 key_head = head / (options_.heads / options_.key_heads);
  const double* const q = &tensors_[A::kQ].values[row(A::kQ, sequence, head, query)];
  Scores visible;
  for (const i64 block : mask.columns(mask_row / mask.block().rows)) {
    for (i64 key = block * width; key < std::min(keys, (block + 1) * width); ++key) {
      const bool is_near = options_.window == 0 || std::abs(key - position) < options_.window;
      const i64 start = row(A::kK, sequence, key_head, key);
      if ((options_.causal && key > position) || (!is_near && key >= options_.sinks) || start < 0)
        continue;
      const auto own = evaluate_({sequence, head, position, key, query},
                                 scale_ * dot(q, &tensors_[A::kK].values[start], size_));
      if (!own.is_shown && !is_full(mask_row / mask.block().rows, block)) continue;
      if (own.score == -HUGE_VAL) continue;
      mod_error_ = std::max(mod_error_, own.error);
      mod_gain_ = std::max(mod_gain_, std::abs(own.slope));
      visible.keys.push_back(key);
      visible.of_keys.push_back(own);
    }
  }
  return visible;
}

template <class Bound>
void RandomCall::bound(A::Buffer buffer, i64 start, const Weights& weights, Bound which) {
  Tensor& tensor = tensors_[buffer];
  const AttentionBounds bounds = bounds_.with_mod(mod_error_, mod_gain_);
  for (i64 i = start; i < start + operation_.row_size(buffer); ++i)
    tensor.tolerances[i] = (bounds.*which)(weights, tensor.values[i]);
}

void RandomCall::attend(i64 sequence, i64 head, i64 query, std::vector<Weights>& of_keys) {
  const i64 key_head = head / (options_.heads / options_.key_heads);
  const auto own = [&](A::Buffer buffer) { return row(buffer, sequence, head, query); };
  const auto of_query = [&](A::Buffer buffer) { return &tensors_[buffer].values[own(buffer)]; };
  const auto of_key = [&](A::Buffer buffer, i64 key) {
    return &tensors_[buffer].values[row(buffer, sequence, key_head, key)];
  };
  const auto [keys, modified] = scores(sequence, head, query);
  std::vector<double> weights;
  for (const ModEvaluator::Result& each : modified) weights.push_back(std::exp(each.score));
  const double total = std::accumulate(weights.begin(), weights.end(),
                                       std::exp(evaluate_({sequence, head}, 0).sink));
  double* const o = of_query(A::kO);
  std::fill_n(o, value_size_, 0);
  for (std::size_t i = 0; i < keys.size(); ++i)
    add_scaled(o, weights[i] / total, of_key(A::kV, keys[i]), value_size_);
  Weights all{std::ssize(keys), 1};
  Tensor& lse = tensors_[A::kLse];
  if (!lse.values.empty()) {
    lse.values[own(A::kLse)] = std::log(total);
    lse.tolerances[own(A::kLse)] = bounds_.with_mod(mod_error_, mod_gain_).of_lse(all.terms);
  }
  if (!is(AttentionPass::backward)) return bound(A::kO, own(A::kO), all, &AttentionBounds::of_mean);

  for (i64 i = 0; i < value_size_; ++i) tensors_[A::kO].round(own(A::kO) + i, o[i]);
  double delta = dot(of_query(A::kDo), o, value_size_);
  if (!tensors_[A::kDlse].values.empty()) {
    tensors_[A::kDlse].round(own(A::kDlse), random_.symmetric());
    delta -= *of_query(A::kDlse);
  }
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const double p = weights[i] / total;
    const double ds = p * (dot(of_query(A::kDo), of_key(A::kV, keys[i]), value_size_) - delta);
    add_scaled(of_query(A::kDq), scale_ * modified[i].slope * ds, of_key(A::kK, keys[i]), size_);
    add_scaled(of_key(A::kDk, keys[i]), scale_ * modified[i].slope * ds, of_query(A::kQ), size_);
    add_scaled(of_key(A::kDv, keys[i]), p, of_query(A::kDo), value_size_);
    all.magnitude += std::abs(ds);
    ++of_keys[keys[i]].terms;
    of_keys[keys[i]].mass += p;
    of_keys[keys[i]].magnitude += std::abs(ds);
  }
  bound(A::kDq, own(A::kDq), all, &AttentionBounds::of_gradient);
}

void RandomCall::solve(i64 sequence, i64 key_head) {
  const i64 group = options_.heads / options_.key_heads;
  std::vector<Weights> of_keys(keys_.lengths[sequence]);
  for (i64 head = key_head * group; head < (key_head + 1) * group; ++head) {
    for (i64 query = 0; query < queries_.lengths[sequence]; ++query)
      attend(sequence, head, query, of_keys);
  }
  for (i64 key = 0; is(AttentionPass::backward) && key < std::ssize(of_keys); ++key) {
    bound(A::kDk, row(A::kDk, sequence, key_head, key), of_keys[key],
          &AttentionBounds::of_gradient);
    bound(A::kDv, row(A::kDv, sequence, key_head, key), of_keys[key], &AttentionBounds::of_mean);
  }
}

// Those that masking hides from all queries.
void RandomCall::spoil_hidden_keys(i64 sequence) {
  const Shape lengths{queries_.lengths[sequence], keys_.lengths[sequence]};
  const CausalWindow window(options_, lengths);
  for (i64 key = 0; key < lengths.cols; ++key) {
    if (lengths.rows > 0 && window.shows_any({0, lengths.rows}, {key, key + 1})) continue;
    for (i64 head = 0; head < options_.key_heads; ++head) {
      for (const A::Buffer buffer : {A::kK, A::kV}) {
        const i64 start = row(buffer, sequence, head, key);
        if (start >= 0)
          std::fill_n(&tensors_[buffer].values[start], operation_.row_size(buffer), NAN);
      }
    }
  }
}

void RandomCall::expect_nan(i64 sequence) {
  for (const A::Buffer buffer : {A::kO, A::kLse, A::kDq, A::kDk, A::kDv}) {
    if (!tensors_[buffer].is_output) continue;
    const bool of_keys = buffer == A::kDk || buffer == A::kDv;
    const Side& side = of_keys ? keys_ : queries_;
    const i64 tokens = form_ == Form::packed ? side.lengths[sequence] : side.most;
    for (i64 i = 0; i < tokens * (of_keys ? options_.key_heads : options_.heads); ++i) {
      const i64 token = i % tokens - (form_ == Form::packed ? 0 : side.starts[sequence]);
      std::fill_n(&tensors_[buffer].tolerances[row(buffer, sequence, i / tokens, token)],
                  buffer == A::kLse ? 1 : operation_.row_size(buffer), NAN);
    }
  }
}

void RandomCall::upload(A::Buffer buffer, ByteView bytes, std::uint8_t around) {
  Bytes image(bytes.size() + 2 * kMargin, around);
  std::ranges::copy(bytes, image.begin() + kMargin);
  void* const memory = memory_.emplace_back(device_.allocate(std::ssize(image))).get();
  device_.copy(memory, image.data(), std::ssize(image));
  call_.buffers[buffer] = static_cast<char*>(memory) + kMargin;
}

std::string RandomCall::output_error(A::Buffer buffer) const {
  const Tensor& tensor = tensors_[buffer];
  const i64 size = size_of(tensor.dtype);
  Bytes image(tensor.values.size() * size + 2 * kMargin);
  device_.copy(image.data(), static_cast<const char*>(call_.buffers[buffer]) - kMargin,
               std::ssize(image));
  for (i64 i = 0; i < std::ssize(tensor.values); ++i) {
    if (std::isnan(tensor.values[i])) continue;
    const double value = load_element(tensor.dtype, &image[kMargin], i);
    const bool is_near =
        value == tensor.values[i] || std::abs(value - tensor.values[i]) <= tensor.tolerances[i];
    if (std::isnan(tensor.tolerances[i]) ? !std::isnan(value) : !is_near) {
      return fmt::format("element {} (strides {}, {}, {}) is {}, but should be {} within {:.3g}", i,
                         tensor.strides[0], tensor.strides[1], tensor.strides[2], value,
                         tensor.values[i], tensor.tolerances[i]);
    }
    std::fill_n(&image[kMargin + i * size], size, kGuard);
  }
  return image == Bytes(image.size(), kGuard) ? kNoError : "it wrote outside its rows";
}

std::string RandomCall::error(const std::function<void(Call)>& launch) {
  for (int buffer = 0; buffer < std::ssize(tensors_); ++buffer) {
    const Tensor& tensor = tensors_[buffer];
    if (tensor.values.empty()) continue;
    const i64 size = size_of(tensor.dtype);
    const std::uint8_t filler = tensor.is_output ? kGuard : kNan;
    Bytes bytes(tensor.values.size() * size, filler);
    for (i64 i = 0; i < std::ssize(tensor.values); ++i) {
      const double unwritten = tensor.is_output && std::isnan(tensor.tolerances[i]) ? 0 : NAN;
      if (!std::isnan(tensor.values[i]))
        store_element(tensor.dtype, bytes.data(), i,
                      tensor.is_output ? unwritten : tensor.values[i]);
    }
    upload(static_cast<A::Buffer>(buffer), bytes, filler);
  }
  launch(call_);
  device_.synchronize();

  constexpr std::array kNames{"Q", "K", "V", "O", "dO", "dQ", "dK", "dV", "LSE", "dLSE"};
  std::string errors;
  for (int buffer = 0; buffer < std::ssize(tensors_); ++buffer) {
    if (!tensors_[buffer].is_output) continue;
    const std::string error = output_error(static_cast<A::Buffer>(buffer));
    if (!error.empty()) errors += fmt::format("{}: {}; ", kNames[buffer], error);
  }
  if (errors.empty()) return kNoError;
  constexpr std::array kForms{"whole", "padded", "packed"};
  errors += fmt::format("{} sequences of at most {}x{}:", kForms[static_cast<int>(form_)],
                        queries_.most, keys_.most);
  for (i64 i = 0; i < sequences_; ++i)
    errors += fmt::format(" {}x{}", queries_.lengths[i], keys_.lengths[i]);
  return errors;
}

}  // namespace

std::string attention_error(const Device& device, const Attention& operation,
                            const std::function<void(Call)>& launch, Random& random) {
  return RandomCall(device, operation, random).error(launch);
}

}  // namespace maskforge::test
