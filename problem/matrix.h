// What a mask or weight file holds, whatever its format.
#pragma once

#include <optional>

#include "maskforge/mask.h"
#include "problem/basics.h"

namespace maskforge {

// The stored entries in compressed rows, each row's columns ascending.
struct Matrix {
  Shape shape;
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  std::vector<double> values;  // one for each entry, unless only the pattern was asked for
  std::optional<DType> dtype;  // of a file of floating-point values
};

// What a reader is asked to keep.
enum class Content { pattern, values };

Matrix transposed(const Matrix& matrix);

// A block is stored if it holds an entry.
Mask mask_of(const Matrix& matrix, const LoadOptions& options);

// BSR values for `mask`, which must cover every entry.
std::vector<double> block_values(const Matrix& matrix, const Mask& mask);

}  // namespace maskforge
