#include "tuner/problem_features.h"

#include <algorithm>

namespace maskforge {
namespace {

bool within(i64 percent, i64 a, i64 b) { return 100 * std::abs(a - b) <= percent * std::max(a, b); }

}  // namespace

ProblemFeatures::Counts ProblemFeatures::counts_of(const Mask& mask) {
  Counts counts{mask.shape(), mask.block(), mask.blocks()};
  std::vector<i64> last_user(mask.grid().cols, -2);
  for (i64 row = 0; row < mask.grid().rows; ++row) {
    const auto columns = mask.columns(row);
    counts.used_rows += columns.empty() ? 0 : 1;
    counts.longest_row = std::max(counts.longest_row, std::ssize(columns));
    for (const i32 col : columns) {
      const i64 last = std::exchange(last_user[col], row);
      counts.used_cols += last < 0 ? 1 : 0;
      counts.shared_blocks += last == row - 1 ? 1 : 0;
    }
  }
  return counts;
}

ProblemFeatures::ProblemFeatures(const Key& key, const Operation& operation) : key_(key) {
  key_.mask_hash.clear();
  for (const Mask& mask : operation.masks()) masks_.push_back(counts_of(mask));
}

bool ProblemFeatures::is_like(const ProblemFeatures& other) const {
  return key_ == other.key_ &&
         std::ranges::equal(masks_, other.masks_, [](const Counts& a, const Counts& b) {
           return a.shape == b.shape && a.block == b.block && within(10, a.blocks, b.blocks) &&
                  within(10, a.used_rows, b.used_rows) && within(10, a.used_cols, b.used_cols) &&
                  within(35, a.longest_row, b.longest_row) &&
                  5 * std::abs(a.shared_blocks - b.shared_blocks) <= a.blocks;
         });
}

}  // namespace maskforge
