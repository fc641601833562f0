// What a mask or weight file holds, whatever its format.
#pragma once

#include <optional>

#include "maskforge/sparse_matrix.h"
#include "problem/mask/mask_ops.h"

namespace maskforge {

// What a reader is asked to keep.
enum class Content { pattern, values };

// What a reader learns beside the entries.
struct Traits {
  std::optional<DType> dtype;      // of a file of floating-point values
  bool weighted = false;           // some real value is neither 0 nor 1
  std::optional<Shape> block;      // of a BSR file
  std::vector<std::string> notes;  // what was passed over, for the user
};

// The stored entries in compressed rows, each row's columns ascending.
struct Matrix {
  Shape shape;
  std::vector<i64> row_start{0};
  std::vector<i32> columns;
  std::vector<double> values;  // one for each entry, or none: then all are 1
  Traits traits;

  PatternView pattern() const { return {shape, row_start, columns}; }
  double value(i64 entry) const { return values.empty() ? 1 : values[entry]; }
};

constexpr bool is_weight(double value) { return value != 0 && value != 1; }

// Complex values serve as a pattern only.
void check_real(bool complex, Content content);

// 0 or 1, or the part that is not finite.
double complex_as_pattern(double real, double imaginary);

Matrix transposed(const Matrix& matrix);

// A BSR file's block, else the detected one.
Shape own_block(const Matrix& matrix);

// A grid's entries say which blocks exist, so their type is not the weights'.
inline std::optional<DType> own_type(const Matrix& matrix, const LoadOptions& options) {
  return options.grid ? std::nullopt : matrix.traits.dtype;
}

bool holds_exactly(DType dtype, const Matrix& matrix);

// A block is stored if it holds an entry.
Mask mask_of(const Matrix& matrix, const LoadOptions& options);

// Calls `visit` with each entry's place among the BSR values of `mask`, which must cover them all,
// and with the entry's number.
template <class Visit>
void visit_block_places(const Matrix& matrix, const Mask& mask, Visit visit) {
  const Shape block = mask.block();
  const auto columns = mask.columns();
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    i64 index = mask.row_start()[row / block.rows];
    for (i64 entry = matrix.row_start[row]; entry < matrix.row_start[row + 1]; ++entry) {
      const i64 col = matrix.columns[entry];
      while (columns[index] < col / block.cols) ++index;
      visit((index * block.rows + row % block.rows) * block.cols + col % block.cols, entry);
    }
  }
}

// BSR values for the mask that mask_of gave. In a grid, an entry's value fills its block.
Bytes block_values(const Matrix& matrix, const Mask& mask, bool grid, DType dtype);
SparseMatrix weights_of(const Matrix& matrix, const Mask& mask, bool grid, DType dtype);

// Every element of the stored blocks, or with `grid` one entry for each block.
Matrix matrix_of(const Mask& mask, bool grid);
Matrix matrix_of(const SparseMatrix& weights);

}  // namespace maskforge
