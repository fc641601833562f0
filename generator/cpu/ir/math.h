// Functions of vectors of f32 or f64, accurate to a few units in the last place. They are inline
// arithmetic, so that a kernel needs no symbol from outside.
#pragma once

#include "generator/cpu/ir/ir.h"

namespace maskforge::cpu {

// For x <= 0. Results below the normal range are 0.
Value exp_of_negative(const Value& x);

// For a normal, finite x. A NaN stays one.
Value log_of_positive(const Value& x);

Value square_root(const Value& x);

// A NaN stays one.
Value activate(Activation activation, const Value& z);

}  // namespace maskforge::cpu
