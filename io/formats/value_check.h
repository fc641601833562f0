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
    max_ = std::max(max_, value);
    zero_ |= value == 0;
    if (value >= 0) return;
    ++negatives_;
    if (value <= min_) min_count_ = value == min_ ? min_count_ + 1 : 1;
    min_ = std::min(min_, value);
    max_negative_ = std::max(max_negative_, value);
  }

  // From then on, values of a size below 2^13 need not be seen.
  bool settled() const { return max_ > 0; }

  // Refuses an additive attention mask, whose large negative values are what is hidden, and adds a
  // note for what may be one.
  void finish(Shape shape, i64 entries, std::vector<std::string>& notes) const;

 private:
  [[noreturn]] static void refuse_value(i64 row, i64 col, double value);

  double max_ = 0;
  bool zero_ = false;
  // Of the negative values.
  i64 negatives_ = 0;
  double min_ = 0;
  i64 min_count_ = 0;
  double max_negative_ = -HUGE_VAL;
};

}  // namespace maskforge
