// Seeded masks and matrices, and plain ways to look at them.
#pragma once

#include <algorithm>

#include "base/dtype.h"
#include "base/random.h"
#include "maskforge/patterns.h"
#include "problem/mask/matrix.h"
#include "support/catch.h"

namespace maskforge::test {

using Rows = std::vector<std::vector<double>>;

inline Mask random_mask(Random& random) {
  const Shape shape{1 + random.below(24), 1 + random.below(24)};
  const Shape block{1 + random.below(4), 1 + random.below(4)};
  const double density = static_cast<double>(random.below(5)) / 4;
  return patterns::uniform(shape, block, density, random.next());
}

// Values of the type at every element of the mask, none of them zero; integers if there is no type.
inline Matrix random_values(const Mask& mask, std::optional<DType> dtype, Random& random) {
  Matrix matrix = matrix_of(mask, false);
  matrix.traits.dtype = dtype;
  for (std::size_t i = 0; i < matrix.columns.size(); ++i) {
    auto value = static_cast<double>(2 + random.below(200));
    if (dtype) {
      double bits = 0;
      store_element(*dtype, &bits, 0, value / 7);
      value = load_element(*dtype, &bits, 0);
    }
    matrix.values.push_back(random.below(2) == 0 ? value : -value);
  }
  return matrix;
}

inline Rows rows_of(const Matrix& matrix) {
  Rows rows(matrix.shape.rows, std::vector<double>(matrix.shape.cols));
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    for (i64 entry = matrix.row_start[row]; entry < matrix.row_start[row + 1]; ++entry) {
      rows[row][matrix.columns[entry]] = matrix.value(entry);
    }
  }
  return rows;
}

inline bool holds(const Mask& mask, i64 row, i64 col) {
  return std::ranges::binary_search(mask.columns(row / mask.block().rows), col / mask.block().cols);
}

// Stores the blocks in which `wanted(row, col)` holds for some element.
template <class Wanted>
Mask mask_where(Shape shape, Shape block, Wanted wanted) {
  const Shape grid = grid_of(shape, block);
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  for (i64 top = 0; top < shape.rows; top += block.rows) {
    std::vector<bool> stored(grid.cols);
    for (i64 row = top; row < std::min(shape.rows, top + block.rows); ++row) {
      for (i64 col = 0; col < shape.cols; ++col) {
        if (wanted(row, col)) stored[col / block.cols] = true;
      }
    }
    for (i32 col = 0; col < grid.cols; ++col) {
      if (stored[col]) columns.push_back(col);
    }
    row_start.push_back(std::ssize(columns));
  }
  return {shape, block, row_start, columns};
}

}  // namespace maskforge::test
