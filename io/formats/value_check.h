// Values that mean "no entry" or "masked out" to their author, and would be read as the opposite.
#pragma once

#include <algorithm>
#include <cmath>

#include "base/basics.h"

namespace maskforge {

// Sees the values of one matrix, in any format. python/maskforge/_value_check.py has the same
// rules.
class ValueCheck {
 public:
  // Refuses NaN and the infinities. Places count from 0.
  void see(i64 row, i64 col, double value) {
    if (!std::isfinite(value)) refuse_value(row, col, value);
    largest_ = std::max(largest_, value);
    zero_ |= value == 0;
    if (value >= 0) return;
    ++negatives_;
    if (value <= least_) least_count_ = value == least_ ? least_count_ + 1 : 1;
    least_ = std::min(least_, value);
    greatest_ = std::max(greatest_, value);
  }

  // From then on, values of a size below 2^13 need not be seen.
  bool settled() const { return largest_ > 0; }

  // Refuses an additive attention mask, whose large negative values are what is hidden, and adds a
  // note for what may be one.
  void finish(Shape shape, i64 entries, std::vector<std::string>& notes) const;

 private:
  [[noreturn]] static void refuse_value(i64 row, i64 col, double value);

  double largest_ = 0;
  bool zero_ = false;
  // Of the negative values.
  i64 negatives_ = 0;
  double least_ = 0;
  i64 least_count_ = 0;
  double greatest_ = -HUGE_VAL;
};

}  // namespace maskforge
