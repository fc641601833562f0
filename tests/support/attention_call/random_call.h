// One random call of an attention pass, with its true results.
#pragma once

#include "base/dtype.h"
#include "problem/reference/attention_bounds.h"
#include "problem/reference/mod_evaluator.h"
#include "support/attention.h"

namespace maskforge::test::attention_call {

using A = Attention;
using Weights = AttentionBounds::Weights;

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
  std::array<Tensor, A::kDsinks + 1> tensors_;
  std::vector<Bytes> mod_tensors_;
  std::array<const void*, Mod::kMaxTensors> mod_pointers_{};
  ModEvaluator evaluate_{operation_.mod(), options_.dtype, mod_pointers_,
                         std::span(call_.scalars).subspan(A::kModWords)};
  double mod_error_ = 0;  // the most so far
  double mod_gain_ = 0;
};

}  // namespace maskforge::test::attention_call
