// Values that mean "no entry" or "masked out" to their author, and would be read as the opposite.
#pragma once

#include <algorithm>
#include <cmath>

#include "problem/basics.h"

namespace maskforge {

// Sees the values of one matrix, in any format.
class ValueCheck {
 public:
  // Refuses NaN and the infinities. Places count from 0.
  void see(i64 row, i64 col, double value) {
    if (!std::isfinite(value)) refuse_value(row, col, value);
    if (value > 0) positive_ = true;
    if (value >= 0) return;
    ++negatives_;
    least_ = std::min(least_, value);
    greatest_ = std::max(greatest_, value);
  }

  // From then on, finite values need not be seen.
  bool settled() const { return positive_; }

  // Refuses an additive attention mask, in which the zeros are what is kept, and adds a note for
  // what may be one.
  void finish(bool has_zeros, std::vector<std::string>& notes) const;

 private:
  [[noreturn]] static void refuse_value(i64 row, i64 col, double value);

  bool positive_ = false;
  // Of the negative values.
  i64 negatives_ = 0;
  double least_ = 0;
  double greatest_ = -HUGE_VAL;
};

}  // namespace maskforge
