#include "io/formats/value_check.h"

namespace maskforge {

void ValueCheck::refuse_value(i64 row, i64 col, double value) {
  refuse("the entry ({}, {}), counted from 0, is {}{}", row, col,
         std::isnan(value) ? "NaN"
         : value < 0       ? "-inf"
                           : "inf",
         value < 0 ? ", as in an additive attention mask; save `mask > -inf`"
                   : ", which is no weight; write 0 for no entry, and 1 for a bare one");
}

void ValueCheck::finish(Shape shape, i64 entries, std::vector<std::string>& notes) const {
  constexpr double kNoWeight = -9984;   // -10000 in bf16
  constexpr double kMildestFill = -10;  // leaves a score a share of 0.005%
  const i64 elements = shape.rows * shape.cols;
  const bool zeros_and_negatives = max_ == 0 && negatives_ > 0 && (zero_ || entries < elements);
  const bool one_fill = negatives_ > 1 && min_ == max_negative_;
  if (zeros_and_negatives && max_negative_ <= (one_fill ? kMildestFill : kNoWeight)) {
    refuse("every non-zero is {:g}{}, as in an additive attention mask; save `mask == 0`",
           max_negative_, min_ == max_negative_ ? "" : " or less");
  }
  if (min_ <= kNoWeight && max_ < -kNoWeight && min_count_ > 1 && 4 * min_count_ >= elements) {
    refuse("{} of the {} values are {:g}, as in an additive attention mask; save `mask > {:g}`",
           min_count_, elements, min_, kNoWeight);
  }
  if (!zeros_and_negatives) return;
  notes.emplace_back(
      "every non-zero is negative, and is taken for a weight; if this is an additive attention "
      "mask, save `mask == 0`");
}

}  // namespace maskforge
