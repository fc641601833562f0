// What the host does for attention on the CPU, whose integers it can read.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/dtype.h"
#include "problem/ops/causal_window.h"
#include "problem/reference/attention_bounds.h"

namespace maskforge {
namespace {

using A = Attention;

const i32* integers(const Call& call, A::Buffer buffer) {
  return static_cast<const i32*>(call.buffers[buffer]);
}

// The queries or the keys of all sequences.
struct Side {
  std::string_view name;
  const i32* values;
  const i32* starts;
  bool packed;
  i64 longest;
  i64 tokens;

  Side(const Call& call, bool of_keys)
      : name(of_keys ? "keys" : "queries"),
        values(integers(call, of_keys ? A::kKeyLengths : A::kQueryLengths)),
        starts(integers(call, of_keys ? A::kKeyStarts : A::kQueryStarts)),
        packed(call.scalars[A::kPacked] != 0),
        longest(call.scalars[of_keys ? A::kKeys : A::kQueries]),
        tokens(call.scalars[of_keys ? A::kKeyTokens : A::kQueryTokens]) {}

  i64 checked_length(std::string_view verb, i64 sequence) const {
    const i64 start = starts == nullptr ? 0 : starts[sequence];
    i64 length = values == nullptr ? longest - start : values[sequence];
    if (start < 0 || start > longest || (start > 0 && start + length > longest)) {
      refuse("{}: the {} of sequence {} run from {} to {}, but the operands from 0 to {}", verb,
             name, sequence, start, start + length, longest);
    }
    if (packed) {
      const i64 end = values[sequence + 1];
      if (length < 0 || end < length || end > tokens) {
        refuse(
            "{}: the {} of sequence {} run from {} to {}, but offsets must rise from 0 to at most "
            "{} tokens",
            verb, name, sequence, length, end, tokens);
      }
      length = end - length;
    }
    if (length < 0 || length > longest) {
      refuse(
          "{}: sequence {} has {} {}, but the mask and the operands allow from 0 to {}; make them "
          "for the longest sequence",
          verb, sequence, length, name, longest);
    }
    return length;
  }
};

// A repeated block's keys would count twice. Columns without keys may repeat, as padding does.
void check_row(const Attention& operation, const Call& call, i64 number, i64 keys) {
  const Mask& mask = operation.mask_of(0);
  const i64 row = number % mask.grid().rows;
  const i64 columns = ceil_div(keys, mask.block().cols);
  std::vector<std::pair<i32, bool>> listed;
  for (const bool is_full : {false, true}) {
    const A::Lists lists = A::lists(false, is_full);
    if (call.buffers[lists.bounds] == nullptr) continue;
    const i32 count = integers(call, lists.bounds)[number];
    const i64 pitch = call.scalars[lists.capacity];
    if (count > pitch) {
      refuse("{}: block row {} counts {} blocks, but its list has room for {}", operation.verb(),
             row, count, pitch);
    }
    for (i64 i = 0; i < count; ++i) {
      const i32 column = integers(call, lists.indices)[number * pitch + i];
      if (column >= 0 && column < columns) listed.emplace_back(column, is_full);
    }
  }
  std::ranges::sort(listed);
  const auto repeat = std::ranges::adjacent_find(listed, {}, &std::pair<i32, bool>::first);
  if (repeat == listed.end()) return;
  refuse("{}: block row {} lists block {} {}", operation.verb(), row, repeat->first,
         repeat[0] == repeat[1] ? "twice" : "as both partial and full");
}

void check_lists(const Attention& operation, const Call& call, i64 sequence, Shape lengths) {
  const Mask& mask = operation.mask_of(0);
  Range rows{0, lengths.rows};
  if (operation.pass() == AttentionPass::decode)
    rows = {decoding_row(mask, lengths.cols - lengths.rows),
            decoding_row(mask, lengths.cols - 1) + 1};
  const i64 masks = operation.options().heads / operation.heads_per_mask();
  const i64 first = call.scalars[A::kListSequences] > 1 ? sequence * masks : 0;
  for (i64 i = first; i < first + masks; ++i) {
    for (i64 row = rows.begin / mask.block().rows; row * mask.block().rows < rows.end; ++row)
      check_row(operation, call, i * mask.grid().rows + row, lengths.cols);
  }
}

void check_pages(const Attention& operation, const Call& call, i64 sequence, Shape lengths) {
  const CausalWindow window(operation.options(), lengths);
  const i64 size = operation.options().page_size;
  for (i64 i = 0; i * size < lengths.cols; ++i) {
    const i32 page = integers(call, A::kPageTable)[sequence * call.scalars[A::kPageTablePitch] + i];
    if (page >= call.scalars[A::kPages] &&
        window.shows_any({0, lengths.rows}, block_range(i, size, lengths.cols))) {
      refuse("decode: sequence {} names page {}, but there are {}; use -1 to hide a page's keys",
             sequence, page, call.scalars[A::kPages]);
    }
  }
}

void clear_token(const Attention& operation, const Call& call, A::Buffer tensor, i64 token) {
  const AttentionParameters& options = operation.options();
  const i64 size = size_of(options.dtype);
  for (i64 head = 0; head < (tensor >= A::kDk ? options.key_heads : options.heads); ++head) {
    const i64 first = head * call.scalars[A::stride_slot(tensor, A::kHead)] +
                      token * call.scalars[A::stride_slot(tensor, A::kToken)];
    std::memset(static_cast<char*>(const_cast<void*>(call.buffers[tensor])) + first * size, 0,
                operation.row_size(tensor) * size);
    if (tensor != A::kO || call.buffers[A::kLse] == nullptr) continue;
    store_element(lse_dtype(options.dtype), const_cast<void*>(call.buffers[A::kLse]),
                  head * call.scalars[A::kQueryTokens] + token, -HUGE_VAL);
  }
}

void check_host_integers(const Attention& operation, const Call& call) {
  const std::string_view verb = operation.verb();
  const Side queries(call, false);
  const Side keys(call, true);
  for (i64 sequence = 0; sequence < call.scalars[A::kSequences]; ++sequence) {
    const Shape lengths{queries.checked_length(verb, sequence),
                        keys.checked_length(verb, sequence)};
    if (lengths.rows == 0) continue;
    if (operation.options().source == MaskSource::device)
      check_lists(operation, call, sequence, lengths);
    if (operation.pass() == AttentionPass::decode) check_pages(operation, call, sequence, lengths);
  }
}

void clear_spare_tokens(const Attention& operation, const Call& call) {
  if (call.scalars[A::kPacked] == 0) return;
  for (const A::Buffer tensor : {A::kO, A::kDq, A::kDk, A::kDv}) {
    if ((tensor == A::kO) != (operation.pass() == AttentionPass::forward)) continue;
    const Side side(call, tensor >= A::kDk);
    for (const Range spare :
         {Range{0, side.values[0]}, Range{side.values[call.scalars[A::kSequences]], side.tokens}}) {
      for (i64 token = spare.begin; token < spare.end; ++token)
        clear_token(operation, call, tensor, token);
    }
  }
}

}  // namespace

void Attention::prepare_on_host(const Call& call) const {
  check_host_integers(*this, call);
  clear_spare_tokens(*this, call);
}

}  // namespace maskforge
