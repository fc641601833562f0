// Finds a call's true results and their tolerances, by plain loops.
#include <cmath>
#include <numeric>

#include "problem/ops/causal_window.h"
#include "support/attention_call/random_call.h"

namespace maskforge::test::attention_call {
namespace {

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

}  // namespace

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
  const double sink = std::exp(evaluate_({sequence, head}, 0).sink);
  const double total = std::accumulate(weights.begin(), weights.end(), sink);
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
  if (Tensor& sinks = tensors_[A::kDsinks]; sinks.is_output && sink > 0) {
    constexpr double kRounding = 3e-5;  // of the exponential, and of sums in f32
    sinks.values[sinks.at(sequence, head, 0)] -= sink / total * delta;
    sinks.tolerances[sinks.at(sequence, head, 0)] +=
        sink / total * kRounding * (1 + std::abs(delta));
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
  if (Tensor& sinks = tensors_[A::kDsinks]; sinks.is_output)
    std::fill_n(&sinks.tolerances[sinks.at(sequence, 0, 0)], options_.heads, NAN);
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

}  // namespace maskforge::test::attention_call
