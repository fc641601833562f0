// The operands of attention, and their checks.
#include <bit>
#include <cmath>
#include <limits>

#include "base/dtype.h"
#include "base/limits.h"
#include "problem/ops/attention.h"
#include "problem/reference/attention_bounds.h"

namespace maskforge {
namespace {

using A = Attention;

constexpr i64 kMaxIndices = std::numeric_limits<i32>::max();
constexpr std::array kTensors{"q", "k", "v", "o", "d_o", "dq", "dk", "dv", "lse", "d_lse"};

void check_range(const Attention& operation, std::string_view name, i64 value, i64 min, i64 max) {
  if (value < min || value > max) {
    refuse("{}: {} is {}, but must be from {} to {}", operation.verb(), name, value, min, max);
  }
}

class CallBuilder {
 public:
  CallBuilder(const Attention& operation, const Call& given, const Call& sizes,
              const OperandChecks& check)
      : operation_(operation),
        options_(operation.options()),
        verb_(check.verb),
        check_(check),
        given_(given),
        packed_(given.scalars[A::kPacked] != 0),
        alignment_(check.on_host ? size_of(options_.dtype) : 16),
        call_(sizes) {}

  std::optional<Call> build() && {
    const bool backward = operation_.pass() == AttentionPass::backward;
    add_scale();
    if (operation_.pass() == AttentionPass::decode) add_pages();
    if (backward && has(A::kDsinks)) add_sink_gradient();
    if (!has_queries() && !(backward && call_.scalars[A::kKeyTokens] > 0)) return std::nullopt;
    for (const A::Buffer input : {A::kQ, A::kK, A::kV}) add_tensor(input, false);
    add_tensor(A::kO, !backward);
    if (backward || has(A::kLse)) add_statistic(A::kLse, !backward);
    add_sequences();
    add_lists();
    if (!options_.mod.empty()) add_mod();
    if (backward) add_gradients();
    check_overlaps();
    stand_in_for_empty_tensors();
    call_.chained = given_.chained;
    return call_;
  }

  std::optional<Call> build_scores() && {
    add_scale();
    if (!has_queries()) return std::nullopt;
    for (const A::Buffer input : {A::kQ, A::kK}) add_tensor(input, false);
    add_sequences();
    return call_;
  }

 private:
  // The bytes from an operand's first to its last.
  struct Span {
    i64 start = 0;
    i64 end = 0;
    bool is_solid = false;  // it has no gaps, in which another operand might lie
    bool is_output = false;
  };

  bool has_queries() const { return call_.scalars[A::kQueryTokens] > 0; }

  bool has(A::Buffer buffer) const { return given_.buffers[buffer] != nullptr; }

  void add_scale() {
    const i64 bits = given_.scalars[A::kScale];
    const double scale =
        bits == kUnset ? 1 / std::sqrt(options_.head_size) : std::bit_cast<double>(bits);
    if (!std::isnormal(static_cast<float>(scale)) || scale < 0)
      refuse("{}: the scale is {}, but must be positive and within the range of f32", verb_, scale);
    call_.scalars[A::kScale] = std::bit_cast<i64>(scale);
  }

  i64 add_count(A::Scalar scalar, std::string_view name, i64 min, i64 max) {
    check_range(operation_, name, given_.scalars[scalar], min, max);
    return call_.scalars[scalar] = given_.scalars[scalar];
  }

  void add_integers(A::Buffer buffer, std::string_view name) {
    check_.pointer(name, given_.buffers[buffer], sizeof(i32));
    call_.buffers[buffer] = given_.buffers[buffer];
  }

  void add_starts(A::Buffer buffer, std::string_view name) {
    if (!has(buffer)) return;
    if (!options_.starts)
      refuse("{}: got {}, which need the option `starts`, and no decoding", verb_, name);
    add_integers(buffer, name);
  }

  void add_sequences() {
    if (packed_ || has(A::kQueryLengths)) add_integers(A::kQueryLengths, "query_lengths");
    if (packed_ || has(A::kKeyLengths)) add_integers(A::kKeyLengths, "key_lengths");
    add_starts(A::kQueryStarts, "query_starts");
    add_starts(A::kKeyStarts, "key_starts");
  }

  void add_sink_gradient() {
    if (!operation_.mod().sink()) refuse("backward: got d_sinks, but the mod has no sink");
    if (call_.scalars[A::kSequences] == 0) return;
    if (!has_queries()) refuse("backward: d_sinks needs a call with room for a query");
    call_.buffers[A::kDsinks] = given_.buffers[A::kDsinks];
    check_.pointer("d_sinks", call_.buffers[A::kDsinks], size_of(lse_dtype(options_.dtype)));
  }

  void add_pages() {
    const i64 pitch = add_count(A::kPageTablePitch, "the page table's pitch", 0, kMaxIndices);
    add_count(A::kPages, "the number of pages", 0, kMaxIndices);
    if (given_.scalars[A::kKeys] > pitch * options_.page_size) {
      refuse("decode: {} keys do not fit in the {} pages of {} that the table has for a sequence",
             given_.scalars[A::kKeys], pitch, options_.page_size);
    }
    if (has_queries() && pitch > 0) add_integers(A::kPageTable, "the page table");
  }

  bool takes_lists(A::Buffer first, A::Buffer second) const {
    if (options_.source == MaskSource::device) return true;
    if (!has(first) && !has(second)) return false;
    refuse("{}: got block lists, but the layer has masks of its own; request MaskSource::device",
           verb_);
  }

  void add_full_lists(bool is_transposed) {
    const auto [bounds, indices, capacity] = A::lists(is_transposed, true);
    if (!options_.full_lists) {
      if (has(bounds)) refuse("{}: got full lists, which need the option `full_lists`", verb_);
      return;
    }
    add_count(capacity, "the full lists' capacity", 1, is_transposed ? kMaxIndices : kMaxDimension);
    for (const A::Buffer buffer : {bounds, indices})
      add_integers(buffer, is_transposed ? "transposed_full_lists" : "full_lists");
  }

  void add_mod() {
    const Mod& mod = operation_.mod();
    const std::span words = std::span(call_.scalars).subspan(A::kModWords);
    std::copy_n(&given_.scalars[A::kModWords], mod.words(), words.begin());
    for (int i = 0; i < Mod::kMaxTensors; ++i) {
      const Mod::Operand& tensor = mod.tensors()[i];
      if (!tensor.is_used()) continue;
      for (int j = tensor.word; j < tensor.word + 2 * tensor.rank; j += 2) {
        check_range(operation_, "a size of a mod's tensor", words[j], 1, kMaxIndices);
        check_range(operation_, "a stride of a mod's tensor", words[j + 1], 0,
                    kMaxOperandElements / words[j]);
      }
      call_.buffers[A::kModTensors + i] = given_.buffers[A::kModTensors + i];
      check_.pointer("a mod's tensor", call_.buffers[A::kModTensors + i],
                     Mod::bytes(tensor.stored));
    }
    for (const Mod::Operand& number : mod.numbers()) {
      if (number.is_used() && number.stored == Mod::Stored::int32)
        check_range(operation_, "a mod's i32", words[number.word], -kMaxIndices - 1, kMaxIndices);
    }
  }

  void add_lists() {
    add_full_lists(false);
    if (!takes_lists(A::kCounts, A::kIndices)) return;
    add_count(A::kListPitch, "the lists' pitch", 1, kMaxDimension);
    add_integers(A::kCounts, "lists.counts");
    add_integers(A::kIndices, "lists.indices");
    const bool per_sequence = given_.scalars[A::kListSequences] != 0;
    call_.scalars[A::kListSequences] = per_sequence ? call_.scalars[A::kSequences] : 1;
  }

  void add_gradients() {
    add_tensor(A::kDo, false);
    for (const A::Buffer output : {A::kDq, A::kDk, A::kDv}) add_tensor(output, true);
    if (has(A::kDlse)) add_statistic(A::kDlse, false);
    add_full_lists(true);
    if (!takes_lists(A::kTransposedStarts, A::kTransposedIndices)) return;
    add_count(A::kTransposedEntries, "the transposed lists' entries", 1, kMaxIndices);
    add_integers(A::kTransposedStarts, "transposed_lists.starts");
    add_integers(A::kTransposedIndices, "transposed_lists.indices");
  }

  // Sequences or pages, heads, and tokens.
  std::array<i64, 3> extents_of(bool of_keys) const {
    const i64 heads = of_keys ? options_.key_heads : options_.heads;
    if (of_keys && operation_.pass() == AttentionPass::decode)
      return {call_.scalars[A::kPages], heads, options_.page_size};
    if (packed_) return {1, heads, given_.scalars[of_keys ? A::kKeyTokens : A::kQueryTokens]};
    return {given_.scalars[A::kSequences], heads, given_.scalars[of_keys ? A::kKeys : A::kQueries]};
  }

  // The stride of a dimension of one is never used, and becomes one that any kernel takes.
  void add_tensor(A::Buffer buffer, bool is_output) {
    const void* const data = given_.buffers[buffer];
    const i64* const given = &given_.scalars[A::stride_slot(buffer, A::kSequence)];
    const bool of_keys = buffer == A::kK || buffer == A::kV || buffer >= A::kDk;
    const std::array<i64, 3> extents = extents_of(of_keys);
    const i64 size = operation_.row_size(buffer);
    const i64 bytes = size_of(options_.dtype);
    const bool tokens_first = packed_ || (of_keys && operation_.pass() == AttentionPass::decode);
    const i64 tokens = std::max<i64>(1, extents[2]);
    std::array<i64, 3> strides{extents[1] * tokens * size, tokens_first ? size : tokens * size,
                               tokens_first ? extents[1] * size : size};
    const bool is_empty = extents[0] == 0 || extents[2] == 0;
    i64 reach = size;
    for (int i = 0; i < 3 && !is_empty; ++i) {
      if (extents[i] == 1) continue;
      if (given[i] != kUnset) strides[i] = given[i];
      if (strides[i] < 0 || strides[i] * bytes % alignment_ != 0 ||
          strides[i] > kMaxOperandElements / extents[i]) {
        refuse(
            "{}: {} has a stride of {}, but needs multiples of {} bytes, from 0 to what a "
            "device can hold",
            verb_, kTensors[buffer], strides[i], alignment_);
      }
      reach += (extents[i] - 1) * strides[i];
    }
    std::ranges::copy(strides, &call_.scalars[A::stride_slot(buffer, A::kSequence)]);
    if (is_empty) return;
    const bool are_apart = rows_are_apart(extents, strides, size);
    if (is_output && !are_apart) refuse("{}: the rows of {} overlap", verb_, kTensors[buffer]);
    check_.pointer(kTensors[buffer], data, alignment_);
    add_span(buffer, data, reach * bytes,
             are_apart && reach == extents[0] * extents[1] * extents[2] * size, is_output);
  }

  // Whether each dimension's stride passes over all those with smaller ones.
  static bool rows_are_apart(const std::array<i64, 3>& extents, const std::array<i64, 3>& strides,
                             i64 size) {
    for (int i = 0; i < 3; ++i) {
      i64 inner = size;
      for (int j = 0; j < 3; ++j) {
        if (j != i && strides[j] <= strides[i]) inner += (extents[j] - 1) * strides[j];
      }
      if (extents[i] > 1 && strides[i] < inner) return false;
    }
    return true;
  }

  void add_statistic(A::Buffer buffer, bool is_output) {
    if (!has_queries()) return;
    const void* const data = given_.buffers[buffer];
    const i64 bytes = size_of(lse_dtype(options_.dtype));
    check_.pointer(kTensors[buffer], data, bytes);
    add_span(buffer, data, call_.scalars[A::kQueryTokens] * options_.heads * bytes, true,
             is_output);
  }

  void add_span(A::Buffer buffer, const void* data, i64 bytes, bool is_solid, bool is_output) {
    const auto start = reinterpret_cast<std::intptr_t>(data);
    spans_[buffer] = {start, start + bytes, is_solid, is_output};
    call_.buffers[buffer] = data;
  }

  // Slices of one wider tensor are interleaved, and are the caller's to get right.
  void check_overlaps() const {
    for (std::size_t i = 0; i < spans_.size(); ++i) {
      for (std::size_t j = 0; spans_[i].is_output && j < spans_.size(); ++j) {
        const Span& a = spans_[i];
        const Span& b = spans_[j];
        if (i != j && a.start < b.end && b.start < a.end &&
            (a.start == b.start || (a.is_solid && b.is_solid))) {
          refuse("{}: {} overlaps {}", verb_, kTensors[i], kTensors[j]);
        }
      }
    }
  }

  void stand_in_for_empty_tensors() {
    const void* const any = call_.buffers[has_queries() ? A::kQ : A::kK];
    const int last = operation_.pass() == AttentionPass::backward ? A::kLse : A::kO;
    for (int buffer = A::kQ; buffer <= last; ++buffer) {
      if (call_.buffers[buffer] == nullptr) call_.buffers[buffer] = any;
    }
  }

  const Attention& operation_;
  const AttentionParameters& options_;
  std::string_view verb_;
  const OperandChecks& check_;
  const Call& given_;
  bool packed_;
  i64 alignment_;
  Call call_;
  std::array<Span, kTensors.size()> spans_{};
};

static_assert(A::kDsinks < Call().buffers.size());
static_assert(A::kIgnored < Call().scalars.size());

// Such as t0, t0_size0, t0_stride0 and n0, of which a real is a double.
void add_mod_operands(const Mod& mod, std::vector<Operand>& all) {
  const auto add_word = [&](std::string name, const Mod::Operand& of, int offset, int count) {
    all.push_back({std::move(name), Operand::scalar,
                   of.is_used() && offset < count ? A::kModWords + of.word + offset : A::kIgnored});
  };
  for (int i = 0; i < Mod::kMaxTensors; ++i) {
    all.push_back({fmt::format("t{}", i), Operand::buffer, A::kModTensors + i});
    for (int j = 0; j < 2 * Mod::kMaxRank; ++j) {
      add_word(fmt::format("t{}_{}{}", i, j % 2 == 0 ? "size" : "stride", j / 2), mod.tensors()[i],
               j, 2 * mod.tensors()[i].rank);
    }
  }
  for (int i = 0; i < Mod::kMaxWords; ++i) add_word(fmt::format("n{}", i), mod.numbers()[i], 0, 1);
}

}  // namespace

std::vector<Operand> Attention::operands() const {
  using enum Operand::Kind;
  std::vector<Operand> all{{"sequences", scalar, kSequences},
                           {"queries", scalar, kQueries},
                           {"keys", scalar, kKeys},
                           {"packed", scalar, kPacked},
                           {"query_tokens", scalar, kQueryTokens},
                           {"key_tokens", scalar, kKeyTokens},
                           {"query_lengths", buffer, kQueryLengths},
                           {"key_lengths", buffer, kKeyLengths},
                           {"query_starts", buffer, kQueryStarts},
                           {"key_starts", buffer, kKeyStarts},
                           {"scale", optional_scalar, kScale},
                           {"counts", buffer, kCounts},
                           {"indices", buffer, kIndices},
                           {"list_pitch", scalar, kListPitch},
                           {"lists_per_sequence", scalar, kListSequences},
                           {"transposed_starts", buffer, kTransposedStarts},
                           {"transposed_indices", buffer, kTransposedIndices},
                           {"transposed_entries", scalar, kTransposedEntries},
                           {"full_counts", buffer, kFullCounts},
                           {"full_indices", buffer, kFullIndices},
                           {"full_list_pitch", scalar, kFullListPitch},
                           {"transposed_full_starts", buffer, kTransposedFullStarts},
                           {"transposed_full_indices", buffer, kTransposedFullIndices},
                           {"transposed_full_entries", scalar, kTransposedFullEntries},
                           {"page_table", buffer, kPageTable},
                           {"page_table_pitch", scalar, kPageTablePitch},
                           {"pages", scalar, kPages}};
  for (int tensor = kQ; tensor <= kDlse; ++tensor) {
    all.push_back({kTensors[tensor], buffer, tensor});
    if (tensor >= kLse) continue;
    int slot = stride_slot(static_cast<Buffer>(tensor), kSequence);
    for (const char* const dimension : {"sequence", "head", "token"}) {
      all.push_back(
          {fmt::format("{}_{}_stride", kTensors[tensor], dimension), optional_scalar, slot++});
    }
  }
  if (mod_.sink()) all.push_back({"d_sinks", buffer, kDsinks});
  if (mod_.size() > 0) add_mod_operands(mod_, all);
  return all;
}

Call Attention::sizes(const Call& given) const {
  const AttentionBatch batch{.sequences = given.scalars[kSequences],
                             .queries = given.scalars[kQueries],
                             .keys = given.scalars[kKeys],
                             .packed = given.scalars[kPacked] != 0,
                             .query_tokens = given.scalars[kQueryTokens],
                             .key_tokens = given.scalars[kKeyTokens]};
  const bool decodes = pass_ == AttentionPass::decode;
  const Shape shape = mask_of(0).shape();
  const i64 max_queries = decodes ? options_.queries : shape.rows;
  check_range(*this, "the number of sequences", batch.sequences, 0, kMaxSequences);
  if (batch.queries < 0 || batch.keys < 0 || batch.queries > max_queries ||
      batch.keys > shape.cols) {
    refuse("{}: got {} queries and {} keys, but the layer takes up to {} and {}", verb(),
           batch.queries, batch.keys, max_queries, shape.cols);
  }
  if (batch.packed && decodes) refuse("decode: sequences cannot be packed");
  if (batch.packed && options_.starts)
    refuse("{}: a layer with the option `starts` takes no packed sequences", verb());
  const i64 query_tokens = batch.packed ? batch.query_tokens : batch.sequences * batch.queries;
  const i64 key_tokens = batch.packed ? batch.key_tokens : batch.sequences * batch.keys;
  check_range(*this, "the number of query tokens", query_tokens, 0, kMaxIndices);
  if (!decodes) {
    check_range(*this, "the number of key tokens", key_tokens, 0, kMaxIndices);
    check_range(
        *this, "sequences x heads x length / 16",
        batch.sequences * options_.heads * ceil_div(std::max(batch.queries, batch.keys), kGranule),
        0, kMaxIndices);
  }
  if (batch.sequences == 0 && (query_tokens > 0 || key_tokens > 0))
    refuse("{}: got packed tokens, but no sequence; pass one, which may be empty", verb());
  Call call;
  call.scalars[kSequences] = batch.sequences;
  // Packed tokens are written even if all sequences are empty.
  call.scalars[kQueries] = query_tokens > 0 ? std::max<i64>(batch.queries, 1) : 0;
  call.scalars[kKeys] = key_tokens > 0 ? std::max<i64>(batch.keys, 1) : 0;
  call.scalars[kQueryTokens] = query_tokens;
  call.scalars[kKeyTokens] = key_tokens;
  call.scalars[kPacked] = batch.packed ? 1 : 0;
  call.scalars[kScratchTokens] = scratch_tokens(query_tokens, batch.sequences);
  return call;
}

bool Attention::check_call(Call& call, const OperandChecks& check) const {
  const std::optional<Call> checked = CallBuilder(*this, call, sizes(call), check).build();
  if (checked) call = *checked;
  return checked.has_value();
}

bool Attention::check_scores(const Call& given, Call& call, const OperandChecks& check) const {
  const std::optional<Call> checked = CallBuilder(*this, given, call, check).build_scores();
  if (checked) call = *checked;
  return checked.has_value();
}

}  // namespace maskforge
