// O = softmax(scale * Q K^T) V over the keys that a query sees, its gradients, and its decoding
// step.
//
// A query sees the keys of its sequence that lie in stored blocks and its causal window. Queries
// and keys are counted from the start of their sequence, so a mask's shape is the most of either. A
// query that sees none gives zeros, zero gradients and a log-sum-exp of minus infinity.
#pragma once

#include "base/limits.h"
#include "maskforge/attention.h"
#include "problem/operation.h"
#include "problem/ops/field_table.h"
#include "problem/ops/mod/mod.h"
#include "problem/target.h"

namespace maskforge {

constexpr std::string_view noun_of(AttentionPass /*any*/) { return "pass"; }
constexpr std::string_view noun_of(MaskSource /*any*/) { return "mask source"; }

struct AttentionParameters {
  static constexpr int kMaxHeads = 4096;
  static constexpr int kMaxHeadSize = 512;
  static constexpr int kMaxDecodeQueries = 16;

  DType dtype = DType::bf16;
  int heads = 1;
  int key_heads = 1;  // divides `heads`; neighbouring heads share one
  int head_size = 128;
  // Masking. A query's position is its number if `align_first`, and else such that the sequence's
  // last query is at its last key. It sees no later key if `causal`. With a window, it sees only
  // the keys less than that far from it, and the first `sinks`.
  bool causal = false;
  i64 window = 0;
  i64 sinks = 0;
  bool align_first = false;
  MaskSource source = MaskSource::baked;
  int queries = 0;    // in decoding: the most of one sequence
  int page_size = 0;  // in decoding
  int sm_limit = 0;
  int threads = 0;
  bool chained = false;     // in decoding; see AttentionOptions
  bool starts = false;      // except in decoding: see kQueryStarts
  std::string mod = {};     // the text of a Mod
  bool full_lists = false;  // see kFullCounts
  int value_size = 0;       // the head size of V and O, if that is another

  int size_of_values() const { return value_size > 0 ? value_size : head_size; }
  Objective objective = Objective::time;

  template <class Visit>
  static void fields(Visit field) {
    constexpr unsigned kOwn = kinds(LayerKind::attention);
    constexpr unsigned kBoth = kOwn | kinds(LayerKind::token_attention);
    constexpr unsigned kAll = kBoth | kinds(LayerKind::selection);
    field(MASKFORGE_FIELD(dtype), {.always = true});
    field(MASKFORGE_FIELD(heads),
          {kAll, "Attention: the heads of Q; by default one for each mask", 0, kMaxHeads, true});
    field(MASKFORGE_FIELD(key_heads),
          {kAll, "Attention: the heads of K and V; by default as many", 0, kMaxHeads, true});
    field(MASKFORGE_FIELD(head_size), {kAll, "Attention: 128 by default", 0, kMaxHeadSize, true});
    field(MASKFORGE_FIELD(value_size),
          {kBoth, "Attention: the head size of V; by default the same", 0, kMaxHeadSize});
    field(MASKFORGE_FIELD(causal), {kAll, "Attention: a query sees no later key"});
    field(MASKFORGE_FIELD(window),
          {kOwn | kinds(LayerKind::selection),
           "Attention: a query sees only keys less than this far away", 0, kMaxDimension});
    field(MASKFORGE_FIELD(sinks),
          {kOwn, "Attention: the first keys, which a window never hides", 0, kMaxDimension});
    field(MASKFORGE_FIELD(align_first), {});
    field(MASKFORGE_FIELD(source), {});
    field(MASKFORGE_FIELD(page_size),
          {kBoth, "Decoding: the tokens in a page of keys", 0, kMaxDimension});
    field(MASKFORGE_FIELD(queries),
          {kBoth, "Decoding: the most of one sequence; 1 by default", 0, kMaxDecodeQueries});
    field(MASKFORGE_FIELD(sm_limit), {});
    field(MASKFORGE_FIELD(threads), {.max = kMaxThreads});
    field(MASKFORGE_FIELD(chained), {});
    field(MASKFORGE_FIELD(starts), {kOwn, "Attention: sequences may be padded on the left too"});
    field(MASKFORGE_FIELD(mod),
          {kOwn, "Attention: changes scores and hides keys, as in 'mask = ge(q, k)'"});
    field(MASKFORGE_FIELD(full_lists),
          {kOwn, "Attention: each call also lists the blocks that the mod's mask spares"});
    field(MASKFORGE_FIELD(objective), {});
  }

  // Those that another operation's options have too.
  template <class Options, class Visit>
  static void shared_fields(Visit field) {
    fields([&](std::string_view key, auto member, const FieldInfo& info) {
      if constexpr (std::invocable<decltype(member), Options&>) field(key, member, info);
    });
  }
};

// Its batch counts sequences.
class Attention final : public Operation {
 public:
  static constexpr std::array<std::string_view, 3> kNames{"attention", "attention_backward",
                                                          "attention_decode"};
  static constexpr i64 kGranule = 16;  // blocks and pages are multiples of this
  static constexpr i64 kMaxSequences = 65535;
  static constexpr i64 kScratchSlack = 128;

  // The slots of a Call. Those that a pass does not use are null or 0. All integers in buffers are
  // i32, and any values that they hold must be harmless. Those that would leave tokens out are
  // refused before a launch on the CPU, and give NaN on a GPU.
  enum Buffer {
    // Each has three strides. On a GPU its rows start at multiples of 16 bytes. One without rows
    // points to any other. In decoding, K and V are pages, which take the place of sequences.
    kQ,
    kK,
    kV,
    kO,
    kDo,
    kDq,
    kDk,
    kDv,
    // In f32, or f64 for f64: {sequences, heads, queries}, or packed {heads, query tokens}. Only
    // the backward pass needs kLse, and kDlse may always be null.
    kLse,
    kDlse,
    // Padded: each sequence's length, or null for kQueries and kKeys. Outputs in the padding are
    // those of a query without keys, or zeros. Packed: each sequence's first token, and the end.
    kQueryLengths,
    kKeyLengths,
    // For MaskSource::device: {kListSequences, masks, block rows} lengths of lists, and the lists
    // of block columns, kListPitch apart. The backward pass also needs those of the transpose,
    // one after another in kTransposedEntries indices, with the start of each and then the end.
    kCounts,
    kIndices,
    kTransposedStarts,
    kTransposedIndices,
    kPageTable,  // {sequences, kPageTablePitch}
    // Each padded sequence's first token, or null for 0. Its length reaches the end by default.
    kQueryStarts,
    kKeyStarts,
    // With `full_lists`: more blocks, in lists of the same kind. The mod's mask does not apply
    // there.
    kFullCounts,
    kFullIndices,
    kTransposedFullStarts,
    kTransposedFullIndices,
    kModTensors,  // the first
    // {sequences, heads} in the type of kLse, or null: the gradient of the mod's sink.
    kDsinks = kModTensors + Mod::kMaxTensors,
  };
  enum Dimension { kSequence, kHead, kToken };
  // In elements. Packed sequences ignore theirs.
  static constexpr int stride_slot(Buffer tensor, Dimension dimension) {
    return 3 * tensor + dimension;
  }
  enum Scalar {
    kSequences = 3 * kLse,
    kQueries,  // of a padded sequence, or the most of a packed one
    kKeys,
    kQueryTokens,  // of all sequences
    kKeyTokens,
    kPacked,
    kScale,          // the bits of a double, which is positive
    kScratchTokens,  // the query tokens, and kScratchSlack for each sequence and one more
    kListSequences,  // 1 if all sequences share their lists
    kListPitch,
    kTransposedEntries,
    kPages,  // in K and V; the keys of a negative page are not seen
    kPageTablePitch,
    kFullListPitch,
    kTransposedFullEntries,
    kModWords,                              // the first
    kIgnored = kModWords + Mod::kMaxWords,  // for what a mod names and does not need
  };

  // The slots of one kind of lists in the call.
  struct Lists {
    Buffer bounds;
    Buffer indices;
    Scalar capacity;
  };
  static constexpr Lists lists(bool is_transposed, bool is_full) {
    if (is_transposed) {
      return is_full ? Lists{kTransposedFullStarts, kTransposedFullIndices, kTransposedFullEntries}
                     : Lists{kTransposedStarts, kTransposedIndices, kTransposedEntries};
    }
    return is_full ? Lists{kFullCounts, kFullIndices, kFullListPitch}
                   : Lists{kCounts, kIndices, kListPitch};
  }

  static constexpr i64 scratch_tokens(i64 query_tokens, i64 sequences) {
    return query_tokens + kScratchSlack * (sequences + 1);
  }

  // One mask, or one for each key head, or one for each head. With MaskSource::device they are only
  // what the operation is tuned on.
  //
  // In decoding, the queries are a sequence's last tokens, whose keys are in the pages already, and
  // kKeys is the most that masks and page table have room for. The one at position p takes the
  // mask's row p - (columns - rows), or its first. Sequences are never packed.
  Attention(AttentionPass pass, std::vector<Mask> masks, const AttentionParameters& options);

  AttentionPass pass() const { return pass_; }
  std::string_view verb() const { return Names<AttentionPass>::kNames.at(static_cast<int>(pass_)); }
  const AttentionParameters& options() const { return options_; }
  i64 row_size(Buffer tensor) const {
    const bool of_values = tensor == kV || tensor == kO || tensor == kDo || tensor == kDv;
    return of_values ? options_.size_of_values() : options_.head_size;
  }
  bool has_gpu_sizes() const;
  const Mod& mod() const { return mod_; }
  const Mask& mask_of(int head) const { return masks_[head / heads_per_mask()]; }
  int heads_per_mask() const { return options_.heads / static_cast<int>(masks_.size()); }

  std::string name() const override { return std::string(kNames[static_cast<int>(pass_)]); }
  std::string parameters() const override { return canonical_json(options_); }
  std::vector<Mask> masks() const override { return masks_; }
  bool is_live() const override { return options_.source == MaskSource::live; }
  bool is_chained() const override { return options_.chained; }
  std::vector<Layout> layouts() const override { return {Layout::bsr}; }
  void check_target(const Target& target) const override;
  std::vector<Operand> operands() const override;
  bool check_call(Call& call, const OperandChecks& check) const override;
  // Checks only what the scores need: Q, K, the scale and the sequences. `call` has its sizes.
  bool check_scores(const Call& given, Call& call, const OperandChecks& check) const;
  Call sizes(const Call& given) const override;
  i64 batch_of(const Call& call) const override { return call.scalars[kSequences]; }
  // Refuses lengths, offsets, lists and pages with which tokens would be left out, and gives the
  // packed tokens that are in no sequence the outputs of a query without keys. A GPU's kernels see
  // to both themselves.
  void prepare_on_host(const Call& call) const override;
  TestCase test_case(i64 batch) const override;
  double flop(i64 batch) const override;
  double bytes(i64 batch) const override;

 private:
  AttentionPass pass_;
  std::vector<Mask> masks_;
  AttentionParameters options_;
  Mod mod_;
};

// `options` are the layer's; each pass keeps those that concern it.
std::shared_ptr<const Attention> attention_operation(AttentionPass pass, std::vector<Mask> masks,
                                                     AttentionParameters options);

}  // namespace maskforge
