#include "problem/formats/value_check.h"

namespace maskforge {

void ValueCheck::refuse_value(i64 row, i64 col, double value) {
  refuse("the entry ({}, {}), counted from 0, is {}{}", row, col,
         std::isnan(value) ? "NaN"
         : value < 0       ? "-inf"
                           : "inf",
         value < 0 ? ", as in an additive attention mask; save `mask > -inf`"
                   : ", which is no weight; write 0 for no entry, and 1 for a bare one");
}

void ValueCheck::finish(bool has_zeros) const {
  if (masked_out_ && !ordinary_ && has_zeros) {
    refuse("every non-zero is {} or less, as in an additive attention mask; save `mask == 0`",
           kMaskedOutScore);
  }
}

}  // namespace maskforge
