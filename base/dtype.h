// The element types on the host.
#pragma once

#include "base/basics.h"

namespace maskforge {

constexpr int size_of(DType dtype) { return dtype == DType::f64 ? 8 : dtype == DType::f32 ? 4 : 2; }

// The largest relative error of rounding to the type, and the largest absolute one near zero.
double unit_roundoff(DType dtype);
double underflow_error(DType dtype);

double load_element(DType dtype, const void* array, i64 index);

// Rounds once, to nearest even.
void store_element(DType dtype, void* array, i64 index, double value);

// FP8 with four bits of exponent and three of fraction. It has NaNs, but no infinities.
constexpr double kLargestE4m3 = 448;
double from_e4m3(std::uint8_t bits);
// Rounds to nearest even, and saturates.
std::uint8_t to_e4m3(double value);

// Refuses a finite value that is too large for the new type.
void convert_elements(DType from_type, const void* from, DType to_type, void* to, i64 count);

}  // namespace maskforge
