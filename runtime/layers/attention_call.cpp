#include "runtime/layers/attention_call.h"

#include <bit>
#include <cmath>
#include <limits>

#include "base/dtype.h"
#include "base/limits.h"
#include "problem/reference/attention_bounds.h"

namespace maskforge {
namespace {

using A = Attention;

constexpr i64 kMostIndices = std::numeric_limits<i32>::max();
constexpr std::array kNames{"q", "k", "v", "o", "d_o", "dq", "dk", "dv", "lse", "d_lse"};

void check_range(const Attention& operation, std::string_view name, i64 value, i64 least,
                 i64 most) {
  if (value < least || value > most) {
    refuse("{}: {} is {}, but must be from {} to {}", verb_of(operation.pass()), name, value, least,
           most);
  }
}

class CallBuilder {
 public:
  CallBuilder(const Attention& operation, const Device& device, const AttentionBatch& batch)
      : operation_(operation),
        options_(operation.options()),
        verb_(verb_of(operation.pass())),
        check_(verb_, device),
        batch_(batch),
        alignment_(device.target().is_cpu() ? size_of(options_.dtype) : 16),
        call_(attention_sizes(operation, batch)) {}

  std::optional<Call> build(const AttentionOperands& operands, const AttentionGradients& gradients,
                            const PageTable& table) && {
    const bool backward = operation_.pass() == AttentionPass::backward;
    add_scale(operands.scale);
    if (operation_.pass() == AttentionPass::decode) add_pages(table);
    if (!has_queries() && !(backward && call_.scalars[A::kKeyTokens] > 0)) return std::nullopt;
    add_tensor(A::kQ, operands.q, false);
    add_tensor(A::kK, operands.k, false);
    add_tensor(A::kV, operands.v, false);
    add_tensor(A::kO, operands.o, !backward);
    if (backward || operands.lse != nullptr) add_statistic(A::kLse, operands.lse, !backward);
    add_lengths(A::kQueryLengths, "query_lengths", batch_.query_lengths);
    add_lengths(A::kKeyLengths, "key_lengths", batch_.key_lengths);
    add_lists(operands.lists);
    if (backward) add_gradients(gradients);
    check_overlaps();
    stand_in_for_empty_tensors();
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

  void add_scale(std::optional<double> given) {
    const double scale = given.value_or(1 / std::sqrt(options_.head_size));
    if (!std::isnormal(static_cast<float>(scale)) || scale < 0)
      refuse("{}: the scale is {}, but must be positive and within the range of f32", verb_, scale);
    call_.scalars[A::kScale] = std::bit_cast<i64>(scale);
  }

  void add_integers(A::Buffer buffer, std::string_view name, const i32* start) {
    check_.pointer(name, start, sizeof(i32));
    call_.buffers[buffer] = start;
  }

  void add_lengths(A::Buffer buffer, std::string_view name, const i32* start) {
    if (start != nullptr || batch_.packed) add_integers(buffer, name, start);
  }

  void add_pages(const PageTable& table) {
    check_range(operation_, "the page table's pitch", table.pitch, 0, kMostIndices);
    check_range(operation_, "the number of pages", table.pages, 0, kMostIndices);
    if (batch_.keys > table.pitch * options_.page_size) {
      refuse("decode: {} keys do not fit in the {} pages of {} that the table has for a sequence",
             batch_.keys, table.pitch, options_.page_size);
    }
    if (has_queries() && table.pitch > 0)
      add_integers(A::kPageTable, "the page table", table.entries);
    call_.scalars[A::kPages] = table.pages;
    call_.scalars[A::kPageTablePitch] = table.pitch;
  }

  bool takes_lists(const void* first, const void* second) const {
    if (options_.source == MaskSource::device) return true;
    if (first == nullptr && second == nullptr) return false;
    refuse("{}: got block lists, but the layer has masks of its own; request MaskSource::device",
           verb_);
  }

  void add_lists(const BlockLists& lists) {
    if (!takes_lists(lists.counts, lists.indices)) return;
    check_range(operation_, "the lists' pitch", lists.pitch, 1, kMaxDimension);
    add_integers(A::kCounts, "lists.counts", lists.counts);
    add_integers(A::kIndices, "lists.indices", lists.indices);
    call_.scalars[A::kListPitch] = lists.pitch;
    call_.scalars[A::kListSequences] = lists.per_sequence ? batch_.sequences : 1;
  }

  void add_lists(const TransposedLists& lists) {
    if (!takes_lists(lists.starts, lists.indices)) return;
    check_range(operation_, "the transposed lists' entries", lists.entries, 1,
                std::numeric_limits<i32>::max());
    add_integers(A::kTurnedStarts, "transposed_lists.starts", lists.starts);
    add_integers(A::kTurnedIndices, "transposed_lists.indices", lists.indices);
    call_.scalars[A::kTurnedEntries] = lists.entries;
  }

  void add_gradients(const AttentionGradients& gradients) {
    add_tensor(A::kDo, gradients.d_o, false);
    add_tensor(A::kDq, gradients.dq, true);
    add_tensor(A::kDk, gradients.dk, true);
    add_tensor(A::kDv, gradients.dv, true);
    if (gradients.d_lse != nullptr) add_statistic(A::kDlse, gradients.d_lse, false);
    add_lists(gradients.transposed_lists);
  }

  // Sequences or pages, heads, and tokens.
  std::array<i64, 3> extents_of(bool of_keys) const {
    const i64 heads = of_keys ? options_.key_heads : options_.heads;
    if (of_keys && operation_.pass() == AttentionPass::decode)
      return {call_.scalars[A::kPages], heads, options_.page_size};
    if (batch_.packed) return {1, heads, of_keys ? batch_.key_tokens : batch_.query_tokens};
    return {batch_.sequences, heads, of_keys ? batch_.keys : batch_.queries};
  }

  template <class Pointer>
  void add_tensor(A::Buffer buffer, const AttentionTensor<Pointer>& tensor, bool is_output) {
    add_rows(buffer, tensor.data, tensor.strides, is_output);
  }

  // The stride of a dimension of one is never used, and becomes one that any kernel takes.
  void add_rows(A::Buffer buffer, const void* data, const std::optional<AttentionStrides>& given,
                bool is_output) {
    const bool of_keys = buffer == A::kK || buffer == A::kV || buffer >= A::kDk;
    const std::array<i64, 3> extents = extents_of(of_keys);
    const i64 size = options_.head_size;
    const i64 bytes = size_of(options_.dtype);
    const bool tokens_first =
        batch_.packed || (of_keys && operation_.pass() == AttentionPass::decode);
    const i64 tokens = std::max<i64>(1, extents[2]);
    std::array<i64, 3> strides{extents[1] * tokens * size, tokens_first ? size : tokens * size,
                               tokens_first ? extents[1] * size : size};
    const bool is_empty = extents[0] == 0 || extents[2] == 0;
    i64 reach = size;
    for (int i = 0; i < 3 && !is_empty; ++i) {
      if (extents[i] == 1) continue;
      if (given) strides[i] = std::array{given->sequence, given->head, given->token}[i];
      if (strides[i] < 0 || strides[i] * bytes % alignment_ != 0 ||
          strides[i] > kMaxOperandElements / extents[i]) {
        refuse(
            "{}: {} has a stride of {}, but needs multiples of {} bytes, from 0 to what a "
            "device can hold",
            verb_, kNames[buffer], strides[i], alignment_);
      }
      reach += (extents[i] - 1) * strides[i];
    }
    std::ranges::copy(strides, &call_.scalars[A::stride_slot(buffer, A::kSequence)]);
    if (is_empty) return;
    const bool are_apart = rows_are_apart(extents, strides);
    if (is_output && !are_apart) refuse("{}: the rows of {} overlap", verb_, kNames[buffer]);
    check_.pointer(kNames[buffer], data, alignment_);
    add_span(buffer, data, reach * bytes,
             are_apart && reach == extents[0] * extents[1] * extents[2] * size, is_output);
  }

  // Whether each dimension's stride passes over all those with smaller ones.
  bool rows_are_apart(const std::array<i64, 3>& extents, const std::array<i64, 3>& strides) const {
    for (int i = 0; i < 3; ++i) {
      i64 inner = options_.head_size;
      for (int j = 0; j < 3; ++j) {
        if (j != i && strides[j] <= strides[i]) inner += (extents[j] - 1) * strides[j];
      }
      if (extents[i] > 1 && strides[i] < inner) return false;
    }
    return true;
  }

  void add_statistic(A::Buffer buffer, const void* data, bool is_output) {
    if (!has_queries()) return;
    const i64 bytes = size_of(lse_dtype(options_.dtype));
    check_.pointer(kNames[buffer], data, bytes);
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
          refuse("{}: {} overlaps {}", verb_, kNames[i], kNames[j]);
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
  OperandChecks check_;
  const AttentionBatch& batch_;
  i64 alignment_;
  Call call_;
  std::array<Span, kNames.size()> spans_{};
};

}  // namespace

std::string_view verb_of(AttentionPass pass) {
  return Names<AttentionPass>::kNames.at(static_cast<std::size_t>(pass));
}

Call attention_sizes(const Attention& operation, const AttentionBatch& batch) {
  const bool decodes = operation.pass() == AttentionPass::decode;
  const std::string_view verb = verb_of(operation.pass());
  const Shape shape = operation.mask_of(0).shape();
  const i64 most_queries = decodes ? operation.options().queries : shape.rows;
  check_range(operation, "the number of sequences", batch.sequences, 0, A::kMaxSequences);
  if (batch.queries < 0 || batch.keys < 0 || batch.queries > most_queries ||
      batch.keys > shape.cols) {
    refuse("{}: got {} queries and {} keys, but the layer takes up to {} and {}", verb,
           batch.queries, batch.keys, most_queries, shape.cols);
  }
  if (batch.packed && decodes) refuse("decode: sequences cannot be packed");
  const i64 query_tokens = batch.packed ? batch.query_tokens : batch.sequences * batch.queries;
  const i64 key_tokens = batch.packed ? batch.key_tokens : batch.sequences * batch.keys;
  check_range(operation, "the number of query tokens", query_tokens, 0, kMostIndices);
  if (!decodes) {
    check_range(operation, "the number of key tokens", key_tokens, 0, kMostIndices);
    check_range(operation, "sequences x heads x length / 16",
                batch.sequences * operation.options().heads *
                    ceil_div(std::max(batch.queries, batch.keys), A::kGranule),
                0, kMostIndices);
  }
  if (batch.sequences == 0 && (query_tokens > 0 || key_tokens > 0))
    refuse("{}: got packed tokens, but no sequence; pass one, which may be empty", verb);
  Call call;
  call.scalars[A::kSequences] = batch.sequences;
  // Packed tokens are written even if all sequences are empty.
  call.scalars[A::kQueries] = query_tokens > 0 ? std::max<i64>(batch.queries, 1) : 0;
  call.scalars[A::kKeys] = key_tokens > 0 ? std::max<i64>(batch.keys, 1) : 0;
  call.scalars[A::kQueryTokens] = query_tokens;
  call.scalars[A::kKeyTokens] = key_tokens;
  call.scalars[A::kPacked] = batch.packed ? 1 : 0;
  call.scalars[A::kScratchTokens] = A::scratch_tokens(query_tokens, batch.sequences);
  return call;
}

std::optional<Call> attention_call(const Attention& operation, const Device& device,
                                   const AttentionOperands& operands,
                                   const AttentionGradients& gradients, const PageTable& table) {
  return CallBuilder(operation, device, operands.batch).build(operands, gradients, table);
}

}  // namespace maskforge
