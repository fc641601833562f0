#include "problem/matrix.h"

#include <algorithm>
#include <numeric>

#include "problem/mask_ops.h"

namespace maskforge {

Matrix transposed(const Matrix& matrix) {
  Matrix result = matrix;
  result.shape = {matrix.shape.cols, matrix.shape.rows};
  result.row_start.assign(result.shape.rows + 1, 0);
  for (const i32 col : matrix.columns) ++result.row_start[col + 1];
  std::partial_sum(result.row_start.begin(), result.row_start.end(), result.row_start.begin());
  std::vector<i64> next = result.row_start;
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    for (i64 from = matrix.row_start[row]; from < matrix.row_start[row + 1]; ++from) {
      const i64 to = next[matrix.columns[from]]++;
      result.columns[to] = static_cast<i32>(row);
      if (!matrix.values.empty()) result.values[to] = matrix.values[from];
    }
  }
  return result;
}

Mask mask_of(const Matrix& matrix, const LoadOptions& options) {
  if (options.grid && !options.block) refuse("a grid needs the size of its blocks; add --block");
  const Mask elements(matrix.shape, {1, 1}, matrix.row_start, matrix.columns);
  if (options.grid) return with_block(elements, *options.block);
  return reblock(elements, options.block ? *options.block : natural_block(elements));
}

std::vector<double> block_values(const Matrix& matrix, const Mask& mask) {
  const Shape block = mask.block();
  std::vector<double> values(stored_values(mask));
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    i64 index = mask.row_start()[row / block.rows];
    for (i64 entry = matrix.row_start[row]; entry < matrix.row_start[row + 1]; ++entry) {
      const i64 col = matrix.columns[entry];
      while (mask.columns()[index] < col / block.cols) ++index;
      values[(index * block.rows + row % block.rows) * block.cols + col % block.cols] =
          matrix.values[entry];
    }
  }
  return values;
}

}  // namespace maskforge
