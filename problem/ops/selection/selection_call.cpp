// The operands of a selection, and the workspace that their sizes call for.
#include <bit>
#include <limits>

#include "problem/ops/selection/selection.h"

namespace maskforge {
namespace {

using A = Attention;
using S = Selection;

constexpr i64 kMaxIndex = std::numeric_limits<i32>::max();
constexpr i64 kFloatsInLine = 32;

static_assert(S::kWorkspaceBytes < Call().scalars.size());

// Larger numbers mean no more than the limit does.
i64 up_to(i64 limit, std::string_view name, i64 given, i64 by_default) {
  if (given == kUnset) return by_default;
  if (given < 0) refuse("select: {} is {}, but must not be negative", name, given);
  return std::min(given, limit);
}

}  // namespace

std::vector<Operand> Selection::operands() const {
  using enum Operand::Kind;
  std::vector<Operand> all = dense_.operands();
  std::erase_if(all, [](const Operand& operand) {
    const auto is_named = [&](const char* start) { return operand.name.starts_with(start); };
    return std::ranges::none_of(
        std::array{"q", "k", "sequences", "scale", "counts", "indices", "list_pitch"}, is_named);
  });
  all.insert(all.end(), {{"count", scalar, kCount},
                         {"share", scalar, kShare},
                         {"local", optional_scalar, kLocal},
                         {"first", scalar, kFirst},
                         {"text_start", optional_scalar, kTextStart},
                         {"list_rows", optional_scalar, kListRows}});
  return all;
}

void Selection::put_rule(Call& call, const SelectionRule& rule) {
  call.scalars[kCount] = rule.count;
  call.scalars[kShare] = std::bit_cast<i64>(rule.share);
  call.scalars[kLocal] = rule.local;
  call.scalars[kFirst] = rule.first;
  call.scalars[kTextStart] = rule.text_start.value_or(kUnset);
  call.scalars[kListRows] = kUnset;
}

void Selection::add_rule(Call& call, const Call& given) const {
  const i64 cols = std::max<i64>(1, ceil_div(call.scalars[A::kKeys], mask().block().cols));
  const i64 count = up_to(cols, "count", given.scalars[kCount], 0);
  const auto share = std::bit_cast<double>(given.scalars[kShare]);
  if (!(share >= 0 && share <= 1)) refuse("select: share is {}, but must be from 0 to 1", share);
  if (count == 0 && share == 0) refuse("select: say how many blocks to keep, by count or share");
  call.scalars[kCount] = count == 0 ? cols : count;
  // All of the weight is all blocks, however it is rounded.
  call.scalars[kShare] = share > 0 && share < 1 ? given.scalars[kShare] : 0;
  call.scalars[kLocal] = up_to(kMaxDimension, "local", given.scalars[kLocal], 1);
  call.scalars[kFirst] = up_to(cols, "first", given.scalars[kFirst], 0);
  call.scalars[kTextStart] =
      up_to(kMaxDimension, "text_start", given.scalars[kTextStart], kMaxDimension);
}

i64 Selection::pitch(const Call& given, i64 keys) const {
  const auto [height, width] = mask().block();
  Call call;
  call.scalars[A::kKeys] = keys;
  add_rule(call, given);
  const i64 local = call.scalars[kLocal];
  const i64 forced =
      call.scalars[kFirst] + (local == 0 ? 0 : ceil_div(height, width) + 2 * local - 1);
  const i64 cols = std::max<i64>(1, ceil_div(keys, width));
  if (call.scalars[kTextStart] < kMaxDimension) return cols;
  return std::min(std::max(call.scalars[kCount], forced), cols);
}

void Selection::add_sizes(Call& call) const {
  auto& scalars = call.scalars;
  const i64 rows = ceil_div(scalars[A::kQueries], mask().block().rows);
  const i64 cols = ceil_div(scalars[A::kKeys], mask().block().cols);
  const i64 query_means = scalars[A::kSequences] * options_.heads * rows;
  const i64 key_heads = scalars[A::kSequences] * options_.key_heads;
  scalars[kQueryBlocks] = rows;
  scalars[kKeyBlocks] = cols;
  scalars[kMeans] = query_means + key_heads * cols;
  scalars[kScoreTiles] =
      key_heads * ceil_div(group() * rows, kScoreTile) * ceil_div(cols, kScoreTile);
  if (std::max(scalars[kMeans], scalars[kScoreTiles]) > kMaxIndex) {
    refuse("select: {} sequences of {} by {} blocks are too many; split the batch",
           scalars[A::kSequences], rows, cols);
  }
  scalars[kScorePitch] = round_up(cols, kFloatsInLine);
  scalars[kKeyMeansAt] = query_means * options_.head_size * 4;
  scalars[kScoresAt] = round_up(scalars[kMeans] * options_.head_size, kFloatsInLine) * 4;
  scalars[kWorkspaceBytes] = scalars[kScoresAt] + query_means * scalars[kScorePitch] * 4;
}

Call Selection::sizes(const Call& given) const {
  if (given.scalars[A::kPacked] != 0) refuse("select: sequences cannot be packed; pad them");
  Call call = dense_.sizes(given);
  add_sizes(call);
  return call;
}

bool Selection::check_call(Call& call, const OperandChecks& check) const {
  const Call given = std::exchange(call, sizes(call));
  add_rule(call, given);
  if (!dense_.check_scores(given, call, check)) return false;

  const i64 rows = up_to(kMaxIndex, "list_rows", given.scalars[kListRows], mask().grid().rows);
  const i64 lists = call.scalars[A::kSequences] * options_.heads * rows;
  if (rows < call.scalars[kQueryBlocks] || lists > kMaxIndex) {
    refuse("select: a head has {} lists, but needs {}, and all must be fewer than 2^31", rows,
           call.scalars[kQueryBlocks]);
  }
  const i64 given_pitch = given.scalars[A::kListPitch];
  if (const i64 least = pitch(given, call.scalars[A::kKeys]);
      given_pitch < least || given_pitch > kMaxDimension) {
    refuse("select: the lists' pitch is {}, but must be from {} to {}", given_pitch, least,
           kMaxDimension);
  }
  const auto output = [&](const char* name, A::Buffer buffer, i64 each) {
    call.buffers[buffer] = given.buffers[buffer];
    return check.matrix(name, call.buffers[buffer], {lists, each}, each, i64{sizeof(i32)});
  };
  const Region counts = output("counts", A::kCounts, 1);
  check.apart("indices", output("indices", A::kIndices, given_pitch), "counts", counts);
  call.scalars[A::kListPitch] = given_pitch;
  call.scalars[kListRows] = rows;
  call.scalars[kLists] = lists;
  return true;
}

}  // namespace maskforge
