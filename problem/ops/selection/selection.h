// Chooses attention's blocks from the means of its queries and keys; see SelectionOptions. Q, K,
// the scale and the sequences are as in Attention, which also checks them.
#pragma once

#include "maskforge/selection.h"
#include "problem/ops/attention.h"

namespace maskforge {

// Those of AttentionParameters that apply.
struct SelectionParameters {
  DType dtype = DType::bf16;
  int heads = 1;
  int key_heads = 1;
  int head_size = 128;
  bool causal = false;
  i64 window = 0;
  bool align_first = false;
  int threads = 0;
  Objective objective = Objective::time;

  template <class Visit>
  static void fields(Visit field) {
    AttentionParameters::shared_fields<SelectionParameters>(field);
  }
};

class Selection final : public Operation {
 public:
  static constexpr std::string_view kName = "selection";
  static constexpr i64 kMaxColumns = 1 << 16;
  // Scores are clamped to this. A NaN counts as the highest, so that attention meets it.
  static constexpr double kLargestScore = 1e30;
  static constexpr i64 kScoreTile = 64;

  // The slots of a Call, beside those of Attention. There is no mod, so they take its place.
  enum Scalar {
    kCount = Attention::kModWords,  // once checked: from 1 to the block columns
    kShare,                         // the bits of a double below 1, or 0 for none
    kLocal,
    kFirst,
    kTextStart,
    kListRows,  // of each head; by default the mask's block rows
    kLists,     // of all sequences and heads

    // A GPU's workspace has the means of Q, those of K, and the scores.
    kQueryBlocks,
    kKeyBlocks,
    kMeans,
    kScoreTiles,
    kScorePitch,
    kKeyMeansAt,
    kScoresAt,
    kWorkspaceBytes,
  };

  // The mask gives the block, and the most queries and keys. Which blocks it stores does not
  // matter.
  Selection(const Mask& mask, const SelectionParameters& options);

  const SelectionParameters& options() const { return options_; }
  const Mask& mask() const { return dense_.mask_of(0); }
  // With the same inputs.
  const Attention& dense() const { return dense_; }
  int group() const { return options_.heads / options_.key_heads; }

  static void put_rule(Call& call, const SelectionRule& rule);
  // The most blocks that a row can keep among so many keys, under the rule of an unchecked call.
  i64 pitch(const Call& given, i64 keys) const;

  std::string name() const override { return std::string(kName); }
  std::string parameters() const override { return canonical_json(options_); }
  std::vector<Mask> masks() const override { return {mask()}; }
  std::vector<Layout> layouts() const override { return {Layout::bsr}; }
  void check_target(const Target& target) const override { dense_.check_target(target); }
  std::vector<Operand> operands() const override;
  bool check_call(Call& call, const OperandChecks& check) const override;
  Call sizes(const Call& given) const override;
  i64 batch_of(const Call& call) const override { return dense_.batch_of(call); }
  void prepare_on_host(const Call& call) const override { dense_.prepare_on_host(call); }
  TestCase test_case(i64 batch) const override;
  TestCase test_case(i64 batch, const SelectionRule& rule) const;
  double flop(i64 batch) const override;
  double bytes(i64 batch) const override;

 private:
  // Both complete a call that `dense_` has checked.
  void add_sizes(Call& call) const;
  void add_rule(Call& call, const Call& given) const;

  SelectionParameters options_;
  Attention dense_;
};

}  // namespace maskforge
