// Attention in which each query token and key head has its own list of blocks of keys, as in NSA,
// MoBA and InfLLM-v2. All heads of a group share the list.
//
// A query sees the keys of its sequence that lie in listed blocks, and if causal, not after it. A
// list may have any order. An entry that repeats counts once, and one that names no block of the
// sequence is ignored. Everything else is as in Attention, which also checks those operands.
#pragma once

#include "problem/ops/attention.h"

namespace maskforge {

struct TokenListOptions {
  static constexpr int kMaxLength = 4096;

  int list_length = 0;

  template <class Visit>
  static void fields(Visit field) {
    field(MASKFORGE_FIELD(list_length),
          {kinds(LayerKind::token_attention), "Token attention: the entries of each token's list",
           0, kMaxLength});
  }
};

// Those of AttentionParameters that apply.
struct TokenParameters : TokenListOptions {
  DType dtype = DType::bf16;
  int heads = 1;
  int key_heads = 1;
  int head_size = 128;
  int value_size = 0;
  bool causal = false;
  bool align_first = false;
  int queries = 0;
  int page_size = 0;  // 0 for decoding from one range of keys for each sequence
  int threads = 0;
  Objective objective = Objective::time;

  template <class Visit>
  static void fields(Visit field) {
    TokenListOptions::fields(field);
    AttentionParameters::shared_fields<TokenParameters>(field);
  }
};

class TokenAttention final : public Operation {
 public:
  static constexpr std::array<std::string_view, 3> kNames{
      "token_attention", "token_attention_backward", "token_attention_decode"};
  static constexpr i64 kMaxBlock = 1 << 16;

  // The slots of a Call, beside those of Attention. There is no mod, so they take its place.
  static constexpr int kLists = Attention::kModTensors;
  enum Scalar {
    kListStrides = Attention::kModWords,  // one for each Attention::Dimension
    kGroupRows = kListStrides + 3,        // the queries, times the heads of a group

    // A GPU's backward pass inverts the lists: each block of a sequence and key head gets a bitmap
    // of tokens, and from that a list. One of more than kPartTokens is split into parts.
    kInvertedLists,
    kQuerySectors,   // of 256 bits, for the longest sequence
    kBitmapSectors,  // for all sequences
    kPartTokens,
    kMaxParts,
    kKeyJobs,  // those, and the lists
    // Where each array starts in the workspace.
    kTermsAt,
    kBitmapsAt,
    kListsAt,
    kTokensAt,
    kPartsAt,
    kPartialsAt,
    kWorkspaceBytes,
  };
  static constexpr i64 kSectorTokens = 256;
  static constexpr i64 kRecordBytes = 16;  // of a row's terms, and of an inverted list

  // The mask's block columns are the lists' blocks. Its shape is the queries and keys to tune for,
  // and no limit. Which blocks it stores does not matter.
  TokenAttention(AttentionPass pass, const Mask& mask, const TokenParameters& options);

  AttentionPass pass() const { return pass_; }
  const TokenParameters& options() const { return options_; }
  // With the same operands, but for the lists.
  const Attention& dense() const { return dense_; }
  int group() const { return options_.heads / options_.key_heads; }
  int block() const { return static_cast<int>(mask_.block().cols); }
  Shape typical_lengths() const { return mask_.shape(); }
  // The blocks that a query of a typical sequence can list, on average.
  double typical_choice() const;

  std::string name() const override { return std::string(kNames[static_cast<int>(pass_)]); }
  std::string parameters() const override { return canonical_json(options_); }
  std::vector<Mask> masks() const override { return {mask_}; }
  std::vector<Layout> layouts() const override { return {Layout::bsr}; }
  void check_target(const Target& target) const override { dense_.check_target(target); }
  std::vector<Operand> operands() const override;
  bool check_call(Call& call, const OperandChecks& check) const override;
  Call sizes(const Call& given) const override;
  i64 batch_of(const Call& call) const override { return dense_.batch_of(call); }
  void prepare_on_host(const Call& call) const override { dense_.prepare_on_host(call); }
  TestCase test_case(i64 batch) const override;
  double flop(i64 batch) const override;
  double bytes(i64 batch) const override;

 private:
  // To those that `dense_` has checked.
  void add_sizes(Call& call) const;

  AttentionPass pass_;
  TokenParameters options_;
  Mask mask_;
  Attention dense_;
};

// One that says only its shape and its block columns.
Mask token_mask(Shape lengths, i64 block);

}  // namespace maskforge
