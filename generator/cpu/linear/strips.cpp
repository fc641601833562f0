#include "generator/cpu/linear/strips.h"

#include <numeric>

#include "generator/cpu/linear/linear_parts.h"

namespace maskforge::cpu {
namespace {

constexpr i64 kMaxLanes = 16;
constexpr i64 kGroupRows = 64;

// Enough strips for about kGroupRows rows, which fill whole vectors if that takes not many more.
i64 group_size(Shape block, int height, i64 strips_per_block) {
  const bool even = block.rows % height == 0;
  const i64 period = std::lcm(even ? height : block.rows, kMaxLanes);
  if (period > 2 * kGroupRows) return ceil_div(kGroupRows, height);
  const i64 rows = round_up(kGroupRows, period);
  return even ? rows / height : rows / block.rows * strips_per_block;
}

// In subblocks, where it reads the table `slots`.
i64 farthest_prefetch(const LinearProblem& problem) {
  return problem.is_transposed() ? Strips::kLookahead : 256;
}

}  // namespace

i64 subblock_width(const LinearProblem& problem) {
  constexpr i64 kWidest = 32;
  const Shape block = problem.mask.block();
  if (block.cols <= kWidest) return block.cols;
  if (block.cols % kMaxLanes == 0 || problem.is_integer()) return std::gcd(block.cols, kWidest);
  i64 width = kMaxLanes;
  while (block.cols % width != 0) ++width;
  return width;
}

std::set<int> strip_heights(Shape block, int maximum) {
  const i64 fewest = ceil_div(block.rows, maximum);
  std::set<int> heights{static_cast<int>(ceil_div(block.rows, fewest))};
  int divisor = static_cast<int>(std::min<i64>(maximum, block.rows));
  while (block.rows % divisor != 0) --divisor;
  if (2 * divisor > maximum) heights.insert(divisor);
  return heights;
}

std::vector<i64> used_squares(const Mask& mask, std::span<const i32> block_cols, int side) {
  std::vector<bool> used(mask.grid().cols);
  for (const i32 col : block_cols) used[col] = true;
  std::vector<i64> squares;
  for (i64 col = 0; col < mask.shape().cols; col += side) {
    const i64 last = std::min(col + side, mask.shape().cols) - 1;
    const auto end = used.begin() + last / mask.block().cols + 1;
    if (std::find(used.begin() + col / mask.block().cols, end, true) != end) {
      squares.push_back(col / side);
    }
  }
  return squares;
}

Strips::Strips(const LinearProblem& problem, int height, i64 slab_cols)
    : problem_(problem),
      mask_(problem.mask),
      height_(height),
      strips_per_block_(ceil_div(mask_.block().rows, height)),
      rows_(problem.operation.shape().rows),
      block_rows_(ceil_div(rows_, mask_.block().rows)),
      count_(rows_ / mask_.block().rows * strips_per_block_ +
             ceil_div(rows_ % mask_.block().rows, height)),
      subblock_(subblock_width(problem)),
      subblocks_per_block_(mask_.block().cols / subblock_),
      slab_cols_(
          round_up(slab_cols > 0 ? slab_cols : padded_cols(), std::lcm(subblock_, kMaxLanes))),
      group_(group_size(mask_.block(), height, strips_per_block_)) {}

i64 Strips::group_rows() const {
  return problem_.options().fp8_output ? Linear::kFp8Group + 2 * margin() : group_ * height_;
}

double Strips::values() const {
  return static_cast<double>(subblocks() * subblock_ * mask_.block().rows);
}

double Strips::steps() const { return static_cast<double>(subblocks() * strips_per_block_); }

// In a very wide block, such as a dense matrix, each row is a stream of its own. The prefetchers
// and the ways of the L1 cache keep up with about six, besides X.
double Strips::crowding() const {
  constexpr i64 kApartBytes = 1024;
  constexpr double kStreams = 6;
  const bool apart =
      !problem_.is_transposed() && mask_.block().cols * problem_.element_bytes() >= kApartBytes;
  return apart ? std::max(1.0, height_ / kStreams) : 1;
}

// The first strip of each share, and then the number of strips. For FP8 outputs they are groups.
std::vector<u32> Strips::shares(i64 expert, i64 row_cost) const {
  const i64 halves = problem_.sides();
  const Shape block = mask_.block();
  const auto cost = [&](i64 strip) {
    const i64 rows = std::min<i64>(height_, block.rows - strip % strips_per_block_ * height_);
    i64 blocks = 0;
    for (i64 part = expert * halves; part < (expert + 1) * halves; ++part)
      blocks += std::ssize(mask_.columns(part * block_rows_ + strip / strips_per_block_));
    return rows * (blocks * block.cols + row_cost);
  };
  i64 total = 0;
  for (i64 strip = 0; strip < count_; ++strip) total += cost(strip);
  std::vector<u32> starts;
  for (i64 strip = 0, done = 0; strip < count_; done += cost(strip++)) {
    // A strip belongs to the share in which its middle lies.
    const i64 share = (2 * done + cost(strip)) * kShares / (2 * total);
    starts.resize(share + 1, static_cast<u32>(strip));
  }
  starts.resize(kShares + 1, static_cast<u32>(count_));
  if (!problem_.options().fp8_output) return starts;
  for (u32& start : starts) {
    const i64 row = std::min(rows_, *first_row(i64{start}).literal());
    start = static_cast<u32>(ceil_div(row, Linear::kFp8Group));
  }
  return starts;
}

void Strips::add_tables(Module& module, i64 row_cost) const {
  std::vector<u32> starts;  // for each block row, of each slab
  std::vector<u32> columns;
  for (i64 row = 0; row < mask_.grid().rows; ++row) {
    for (const i64 block_col : mask_.columns(row)) {
      for (i64 part = 0; part < subblocks_per_block_; ++part) {
        const i64 column = block_col * mask_.block().cols + part * subblock_;
        starts.resize(row * slabs() + column / slab_cols_ + 1, static_cast<u32>(columns.size()));
        columns.push_back(static_cast<u32>(column % slab_cols_));
      }
    }
  }
  starts.resize((mask_.grid().rows + 1) * slabs(), static_cast<u32>(columns.size()));
  columns.resize(columns.size() + kLookahead);
  std::vector<u32> all_shares;
  for (i64 expert = 0; expert < problem_.runs(); ++expert)
    std::ranges::copy(shares(expert, row_cost), std::back_inserter(all_shares));
  module.add_table("shares", all_shares, count_);
  module.add_table("starts", starts, UINT32_MAX);
  module.add_table("columns", columns, slab_cols_ - 1);
  if (!problem_.has_slots()) return;
  std::vector<u32> slots(problem_.slots().begin(), problem_.slots().end());
  slots.resize(slots.size() + mask_.grid().cols + farthest_prefetch(problem_));
  module.add_table("slots", slots, UINT32_MAX);
}

Value Strips::start_of_share(Routine& routine, const Value& expert, const Value& share) const {
  return routine.table("shares")[expert * (kShares + 1) + share];
}

Value Strips::first_row(const Value& strip) const {
  if (mask_.block().rows % height_ == 0) return strip * height_;
  return strip / strips_per_block_ * mask_.block().rows + strip % strips_per_block_ * height_;
}

void Strips::for_groups(Routine& routine, const Value& begin, const Value& end,
                        const std::function<void(const Group&)>& body) const {
  if (problem_.options().fp8_output) {
    const auto strip_of = [&](const Value& row) {
      return row / mask_.block().rows * strips_per_block_ + row % mask_.block().rows / height_;
    };
    return routine.loop(begin, end, 1, [&](const Value& group) {
      const Value row = group * Linear::kFp8Group;
      const Value rows = min(rows_ - row, Linear::kFp8Group);
      body({strip_of(row), strip_of(row + rows - 1) + 1, row, rows});
    });
  }
  routine.loop(begin / group_ * group_, end, group_, [&](const Value& start) {
    const Value first = max(start, begin);
    const Value last = min(start + group_, end);
    const Value row = first_row(first);
    body({first, last, row, min(first_row(last), rows_) - row});
  });
}

void Strips::for_strips(Routine& routine, const Value& expert, const Value& begin, const Value& end,
                        const Value& slab, const std::function<void(const Strip&)>& body) const {
  const Pointer starts = routine.table("starts");
  const auto last_height = static_cast<int>(mask_.block().rows - (strips_per_block_ - 1) * height_);
  const auto walk = [&](const Value& first_block_row, const Value& half, const Value& index) {
    const Value entry = (first_block_row + index / strips_per_block_) * slabs() + slab;
    Strip strip{height_, first_row(index), index % strips_per_block_, starts[entry],
                starts[entry + 1]};
    const Value goes_back = less(strip.part, strips_per_block_ - 1);
    strip.next_part = select(goes_back, strip.part + 1, 0);
    strip.rewind = select(goes_back, strip.end - strip.begin, 0);
    strip.below = starts[entry + slabs()];
    strip.half = half;
    if (last_height == height_) return body(strip);
    Strip last = strip;
    last.height = last_height;
    routine.when(
        goes_back, [&] { body(strip); }, [&] { body(last); });
  };
  routine.loop(0, problem_.sides(), 1, [&](const Value& half) {
    const Value first_block_row = (expert * problem_.sides() + half) * block_rows_;
    routine.loop(begin, end, 1, [&](const Value& index) { walk(first_block_row, half, index); });
  });
}

Value Strips::column(Routine& routine, const Value& index) const {
  return routine.table("columns")[index];
}

Patch Strips::weights(Routine& routine, const Value& part, const Value& index) const {
  const Shape block = mask_.block();
  const bool transposed = problem_.is_transposed();
  const i64 row_pitch = transposed ? 1 : block.cols;
  const i64 col_pitch = transposed ? block.rows : 1;
  const Value own = index / subblocks_per_block_;
  const Value slot = problem_.has_slots() ? routine.table("slots")[own] : own;
  const Value in_block =
      index % subblocks_per_block_ * (subblock_ * col_pitch) + part * (height_ * row_pitch);
  const Pointer values = routine.buffer(Linear::kW, elements_of(problem_).stored());
  return {values + (slot * (block.rows * block.cols) + in_block), row_pitch, col_pitch};
}

Patch Strips::later_weights(Routine& routine, const Strip& strip, const Value& index,
                            i64 bytes) const {
  const i64 subblocks = ceil_div(bytes, height_ * subblock_ * problem_.element_bytes());
  const Value ahead =
      index + (problem_.has_slots() ? std::min(subblocks, farthest_prefetch(problem_)) : subblocks);
  const Value stays = strips_per_block_ > 1 ? less(ahead, strip.end) : 1;
  const Value part = select(stays, strip.part, strip.next_part);
  return weights(routine, part, ahead - select(stays, 0, strip.rewind));
}

// A hardware prefetcher foresees neither the strides of the walk nor its turns.
void Strips::prefetch(Routine& routine, const Strip& strip, const Value& index, i64 bytes) const {
  constexpr i64 kLongestRun = 256;
  if (bytes == 0) return;
  const i64 area = std::min(strip.height * subblock_, 2 * kLongestRun);
  if (problem_.is_transposed() && strips_per_block_ > 1) {
    // A block's strips share its cache lines, so each fetches a part of the next block row's.
    const Pointer first = weights(routine, 0, strip.below + (index - strip.begin)).first;
    return (first + strip.part * (height_ * subblock_)).prefetch(area);
  }
  const Patch later = later_weights(routine, strip, index, bytes);
  if (subblocks_per_block_ == 1 || problem_.is_transposed()) return later.first.prefetch(area);
  for (int row = 0; row < strip.height; ++row) {
    (later.first + row * later.row_pitch).prefetch(std::min(subblock_, kLongestRun));
  }
}

}  // namespace maskforge::cpu
