#include "problem/mask/row_grouping.h"

#include <algorithm>
#include <numeric>

#include "problem/mask/mask_ops.h"

namespace maskforge {
namespace {

// Of the pairs of rows that share a tile's columns, counted for each such tile. The time follows
// it.
constexpr i64 kMaxMeetings = 300'000'000;

// Grows one group at a time, and knows for each other row how many tiles it shares with the group.
class Grouper {
 public:
  Grouper(const Mask& strips, i64 rows)
      : strips_(strips),
        users_(strips.grid().cols),
        in_group_(users_.size()),
        shared_(rows),
        placed_(rows) {
    for (i32 row = 0; row < rows; ++row) {
      for (const i32 col : strips.columns(row)) users_[col].push_back(row);
    }
  }

  i64 meetings() const {
    i64 count = 0;
    for (const auto& rows : users_) count += std::ssize(rows) * std::ssize(rows) / 2;
    return count;
  }

  bool is_placed(i32 row) const { return placed_[row]; }

  void add(i32 row) {
    placed_[row] = true;
    for (const i32 col : strips_.columns(row)) {
      if (in_group_[col]) continue;
      in_group_[col] = true;
      cols_.push_back(col);
      std::erase_if(users_[col], [&](i32 user) { return is_placed(user); });
      for (const i32 user : users_[col]) {
        if (shared_[user]++ == 0) neighbours_.push_back(user);
      }
    }
  }

  // Of the rows that share any tile: the one with the most shared tiles less new ones.
  std::optional<i32> best_neighbour() const {
    std::optional<i32> best;
    i64 best_gain = 0;
    for (const i32 row : neighbours_) {
      const i64 gain = 2 * shared_[row] - (starts_[row + 1] - starts_[row]);
      if (!is_placed(row) && (!best || gain > best_gain))
        std::tie(best, best_gain) = std::pair(row, gain);
    }
    return best;
  }

  void end_group() {
    for (const i32 col : cols_) in_group_[col] = false;
    for (const i32 row : neighbours_) shared_[row] = 0;
    cols_.clear();
    neighbours_.clear();
  }

 private:
  const Mask& strips_;
  const std::span<const i64> starts_ = strips_.row_start();
  std::vector<std::vector<i32>> users_;  // of each column of tiles
  std::vector<bool> in_group_;
  std::vector<i32> cols_;
  std::vector<i64> shared_;
  std::vector<i32> neighbours_;
  std::vector<bool> placed_;
};

}  // namespace

std::vector<i32> group_block_rows(const Mask& mask, Shape tile) {
  const i64 height = mask.block().rows;
  if (height >= tile.rows || tile.rows % height != 0) return {};
  const Mask strips = reblock(mask, {height, tile.cols});
  const i64 rows = mask.shape().rows / height;
  Grouper grouper(strips, rows);
  if (grouper.meetings() > kMaxMeetings) return {};

  std::vector<i32> seeds(rows);
  std::iota(seeds.begin(), seeds.end(), 0);
  std::ranges::stable_sort(seeds, std::greater(),
                           [&](i32 row) { return strips.columns(row).size(); });
  std::vector<i32> order;
  for (auto seed = seeds.begin(); std::ssize(order) < rows;) {
    if (std::ssize(order) % (tile.rows / height) == 0) grouper.end_group();
    while (grouper.is_placed(*seed)) ++seed;
    grouper.add(order.emplace_back(grouper.best_neighbour().value_or(*seed)));
  }
  if (rows < mask.grid().rows) order.push_back(static_cast<i32>(rows));
  return order;
}

Mask reorder_rows(const Mask& mask, std::span<const i32> order) {
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  for (const i32 row : order) {
    columns.insert(columns.end(), mask.columns(row).begin(), mask.columns(row).end());
    row_start.push_back(std::ssize(columns));
  }
  return {mask.shape(), mask.block(), std::move(row_start), std::move(columns)};
}

}  // namespace maskforge
