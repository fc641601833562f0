// Values that mean "no entry" or "masked out" to their author, and would be read as the opposite.
#pragma once

#include <cmath>

#include "problem/basics.h"

namespace maskforge {

// Sees the values of one matrix, in any format.
class ValueCheck {
 public:
  // Refuses NaN and the infinities. Places count from 0.
  void see(i64 row, i64 col, double value) {
    if (!std::isfinite(value)) refuse_value(row, col, value);
    if (value != 0) (value <= kMaskedOutScore ? masked_out_ : ordinary_) = true;
  }

  // From then on, finite values need not be seen.
  bool settled() const { return ordinary_; }

  // Refuses an additive attention mask, in which the zeros are what is kept.
  void finish(bool has_zeros) const;

 private:
  static constexpr double kMaskedOutScore = -9984;  // -10000 in bf16

  [[noreturn]] static void refuse_value(i64 row, i64 col, double value);

  bool masked_out_ = false;
  bool ordinary_ = false;
};

}  // namespace maskforge
