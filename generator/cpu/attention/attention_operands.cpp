#include "generator/cpu/attention/attention_operands.h"

#include "problem/mask/transposed.h"

namespace maskforge::cpu {
namespace {

using A = Attention;

std::string table_name(std::string_view what, bool is_transposed) {
  return fmt::format("{}{}", is_transposed ? "transposed_" : "", what);
}

Value integer_at(const Pointer& place) { return cast("sext", place.load(0), Scalar::i64); }
Value clamp(const Value& value, const Value& maximum) { return max(min(value, maximum), 0); }

}  // namespace

void add_block_tables(Module& module, const Attention& operation, bool is_transposed) {
  if (operation.options().source == MaskSource::device) return;
  std::vector<u32> starts{0};
  std::vector<u32> blocks;
  for (const Mask& given : operation.masks()) {
    const Mask mask = is_transposed ? transposed(given).mask : given;
    for (const i64 end : mask.row_start().subspan(1)) starts.push_back(blocks.size() + end);
    blocks.insert(blocks.end(), mask.columns().begin(), mask.columns().end());
  }
  const Shape grid = operation.mask_of(0).grid();
  module.add_table(table_name("starts", is_transposed), starts, UINT32_MAX);
  module.add_table(table_name("blocks", is_transposed), blocks,
                   is_transposed ? grid.rows : grid.cols);
}

Sequence::Sequence(Routine& routine, const Attention& operation, const Value& index)
    : routine_(routine),
      operation_(operation),
      index_(index),
      is_packed_(less(0, routine.scalar(A::kPacked))),
      queries_(side(A::kQueryLengths, A::kQueries, A::kQueryTokens)),
      keys_(side(A::kKeyLengths, A::kKeys, A::kKeyTokens)),
      shift_(operation.options().align_first ? 0 : keys_.length - queries_.length) {}

Value Sequence::has(A::Buffer buffer) const {
  return less(0, cast("ptrtoint", routine_.buffer(buffer, Scalar::i8).address, Scalar::i64));
}

// Without the buffer, any memory will do for the loads, whose results are not used.
Pointer Sequence::own_integer(A::Buffer buffer) const {
  return {select(has(buffer), (routine_.buffer(buffer, Scalar::i32) + index_).address,
                 routine_.scratch(0, Scalar::i32).address),
          Scalar::i32};
}

Value Sequence::place(const Side& side, const Value& token) const {
  Value sum = side.start + token;
  if (!operation_.options().starts) return sum;
  return select(less(sum, side.extent), sum, sum - side.extent);
}

Side Sequence::side(A::Buffer lengths, A::Scalar maximum, A::Scalar tokens) const {
  const Pointer own = own_integer(lengths);
  const Value limit = routine_.scalar(maximum);
  if (operation_.options().starts) {
    const A::Buffer starts = lengths == A::kKeyLengths ? A::kKeyStarts : A::kQueryStarts;
    const Value start = clamp(select(has(starts), integer_at(own_integer(starts)), 0), limit);
    return {start, clamp(select(has(lengths), integer_at(own), limit), limit - start), limit};
  }
  const Value all = routine_.scalar(tokens);
  const Value given = select(has(lengths), integer_at(own + select(is_packed_, 1, 0)), limit);
  const Value start = select(is_packed_, clamp(integer_at(own), all), 0);
  const Value length = clamp(select(is_packed_, min(given, all) - start, given), limit);
  return {start, length, select(is_packed_, length, limit)};
}

Value Sequence::page_of(const Value& key) const {
  return integer_at(
      routine_.buffer(A::kPageTable, Scalar::i32) +
      (index_ * routine_.scalar(A::kPageTablePitch) + key / operation_.options().page_size));
}

Pointer Sequence::row(A::Buffer tensor, Scalar element, const Value& head,
                      const Value& token) const {
  const bool of_keys = tensor == A::kK || tensor == A::kV || tensor == A::kDk || tensor == A::kDv;
  const bool paged = of_keys && operation_.pass() == AttentionPass::decode;
  const auto times = [&](A::Dimension dimension, const Value& index) {
    return index * routine_.scalar(A::stride_slot(tensor, dimension));
  };
  const Value outer = paged ? page_of(token) : select(is_packed_, 0, index_);
  const Value inner =
      paged ? token % operation_.options().page_size : place(of_keys ? keys_ : queries_, token);
  return routine_.buffer(tensor, element) +
         (times(A::kSequence, outer) + times(A::kHead, head) + times(A::kToken, inner));
}

Pointer Sequence::statistic(A::Buffer buffer, Scalar element, const Value& head,
                            const Value& query) const {
  const Value padded = (index_ * operation_.options().heads + head) * routine_.scalar(A::kQueries);
  if (operation_.options().starts)
    return routine_.buffer(buffer, element) + (padded + place(queries_, query));
  const Value packed = head * routine_.scalar(A::kQueryTokens) + queries_.start;
  return routine_.buffer(buffer, element) + (select(is_packed_, packed, padded) + query);
}

Value Sequence::shows(const Value& first, const Value& last, const Value& first_key,
                      const Value& last_key) const {
  const AttentionParameters& options = operation_.options();
  const i64 reach = options.causal ? 1 : options.window;
  if (reach == 0) return 1;
  Value is_early = less(first_key - last, reach);
  if (options.window == 0) return is_early;
  const Value is_recent = less(first - last_key, options.window);
  const Value is_sink = less(first_key, options.sinks);
  return options.causal ? is_early & (is_recent | is_sink) : (is_early & is_recent) | is_sink;
}

Value Sequence::may_hide(const Value& first, const Value& last, const Value& first_key,
                         const Value& last_key) const {
  const AttentionParameters& options = operation_.options();
  const i64 none = i64{1} << 40;
  const i64 behind = options.window > 0 ? options.window : none;
  return less((options.causal ? 1 : behind) - 1, last_key - first) |
         less(behind - 1, last - first_key);
}

void Sequence::for_each_run(bool is_transposed, const Value& head, const Value& block, i64 step,
                            const Visit& visit) const {
  const Mask& mask = operation_.mask_of(0);
  const i64 side = is_transposed ? mask.block().rows : mask.block().cols;
  const i64 lists = is_transposed ? mask.grid().cols : mask.grid().rows;
  const Value length = (is_transposed ? queries_ : keys_).length;
  const auto visit_block = [&](const Value& index, const Value& is_partial) {
    const Value end = select(less(index, 0), index * side, min((index + 1) * side, length));
    routine_.loop(index * side, end, step, [&](const Value& first) {
      Value is_there = 1;
      if (operation_.pass() == AttentionPass::decode)
        is_there = less(-1, page_of(first)) & less(page_of(first), routine_.scalar(A::kPages));
      routine_.when(is_there, [&] { visit(first, min(end - first, step), is_partial); });
    });
  };

  const Value list = head / operation_.heads_per_mask() * lists + block;
  if (operation_.options().source != MaskSource::device) {
    const Pointer starts = routine_.table(table_name("starts", is_transposed));
    const Pointer blocks = routine_.table(table_name("blocks", is_transposed));
    routine_.loop(starts[list], starts[list + 1], 1,
                  [&](const Value& i) { visit_block(blocks[i], 1); });
    return;
  }
  const Value own = select(less(1, routine_.scalar(A::kListSequences)), index_, 0) *
                        (std::ssize(operation_.masks()) * lists) +
                    list;
  const auto visit_list = [&](const Value& is_partial) {
    const auto either = [&](const auto& of) {
      const Value partial = of(A::lists(is_transposed, false));
      return is_partial.literal() ? partial
                                  : select(is_partial, partial, of(A::lists(is_transposed, true)));
    };
    const auto integers = [&](A::Buffer A::Lists::*buffer) {
      return Pointer{
          either([&](A::Lists of) { return routine_.buffer(of.*buffer, Scalar::i32).address; }),
          Scalar::i32};
    };
    const Value capacity = either([&](A::Lists of) { return routine_.scalar(of.capacity); });
    const Pointer bounds = integers(&A::Lists::bounds) + own;
    const Pointer indices = integers(&A::Lists::indices);
    const Value bound = clamp(integer_at(bounds), capacity);
    const Value begin = is_transposed ? bound : own * capacity;
    const Value end = is_transposed ? clamp(integer_at(bounds + 1), capacity) : begin + bound;
    routine_.loop(begin, end, 1,
                  [&](const Value& i) { visit_block(integer_at(indices + i), is_partial); });
  };
  if (!operation_.options().full_lists) return visit_list(1);
  routine_.loop(0, 2, 1, [&](const Value& kind) { visit_list(equal(kind, 0)); });
}

}  // namespace maskforge::cpu
