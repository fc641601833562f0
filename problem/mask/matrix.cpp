#include "problem/mask/matrix.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/dtype.h"
#include "base/limits.h"
#include "problem/mask/block_detection.h"

namespace maskforge {

void check_real(bool complex, Content content) {
  if (complex && content == Content::values) {
    refuse("the values are complex, which serve as a pattern but not as weights");
  }
}

double complex_as_pattern(double real, double imaginary) {
  if (!std::isfinite(real)) return real;
  if (!std::isfinite(imaginary)) return imaginary;
  return real != 0 || imaginary != 0 ? 1 : 0;
}

Matrix transposed(const Matrix& matrix) {
  Matrix result = matrix;
  result.shape = {matrix.shape.cols, matrix.shape.rows};
  if (auto& block = result.traits.block) std::swap(block->rows, block->cols);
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

Shape own_block(const Matrix& matrix) {
  if (matrix.traits.block) return *matrix.traits.block;
  const Runs runs(matrix.pattern());
  return matrix.traits.weighted ? natural_block_of_weights(runs) : natural_block(runs);
}

bool holds_exactly(DType dtype, const Matrix& matrix) {
  return std::ranges::all_of(matrix.values, [&](double value) {
    double element = 0;
    store_element(dtype, &element, 0, value);
    return load_element(dtype, &element, 0) == value;
  });
}

Mask mask_of(const Matrix& matrix, const LoadOptions& options) {
  if (options.grid && !options.block) refuse("a grid needs the size of its blocks; add --block");
  if (options.grid) return with_block(matrix.pattern(), *options.block);
  return reblock(matrix.pattern(), options.block ? *options.block : own_block(matrix));
}

Bytes block_values(const Matrix& matrix, const Mask& mask, bool grid, DType dtype) {
  const Shape block = mask.block();
  check_stored_values(mask.blocks(), block);
  Bytes values(stored_values(mask) * size_of(dtype));
  const auto put = [&](i64 place, i64 entry) {
    const double value = matrix.value(entry);
    convert_elements(DType::f64, &value, dtype, &values[place * size_of(dtype)], 1);
  };
  if (grid) {
    const i64 count = stored_values(mask);
    for (i64 place = 0; place < count; ++place) put(place, place / (block.rows * block.cols));
  } else {
    visit_block_places(matrix, mask, put);
  }
  return values;
}

SparseMatrix weights_of(const Matrix& matrix, const Mask& mask, bool grid, DType dtype) {
  const Bytes values = block_values(matrix, mask, grid, dtype);
  return {mask, {values.data(), dtype, {mask.blocks(), mask.block().rows, mask.block().cols}}};
}

Matrix matrix_of(const Mask& mask, bool grid) {
  if (grid && is_ragged(mask.shape(), mask.block())) {
    refuse("a grid cannot hold the ragged edge of {} in blocks of {}; write elements instead",
           to_string(mask.shape()), to_string(mask.block()));
  }
  const Shape scale = grid ? Shape{1, 1} : mask.block();
  const i64 entries = grid ? mask.blocks() : cover_of(mask, mask.block()).elements;
  check_entries(entries);
  Matrix matrix{.shape = grid ? mask.grid() : mask.shape()};
  if (!grid) matrix.traits.block = mask.block();
  matrix.columns.reserve(entries);
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    for (const i64 block_col : mask.columns(row / scale.rows)) {
      const i64 end = std::min(matrix.shape.cols, (block_col + 1) * scale.cols);
      for (i64 col = block_col * scale.cols; col < end; ++col) {
        matrix.columns.push_back(static_cast<i32>(col));
      }
    }
    matrix.row_start.push_back(std::ssize(matrix.columns));
  }
  return matrix;
}

Matrix matrix_of(const SparseMatrix& weights) {
  const Values values = weights.values();
  Matrix matrix = matrix_of(weights.mask(), false);
  matrix.traits.dtype = values.dtype;
  matrix.values.resize(matrix.columns.size());
  visit_block_places(matrix, weights.mask(), [&](i64 place, i64 entry) {
    matrix.values[entry] = load_element(values.dtype, values.data, place);
  });
  return matrix;
}

}  // namespace maskforge
