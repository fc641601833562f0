// From codes and scales to a quantized layer's packed weights.
#pragma once

#include "base/dtype.h"
#include "maskforge/quantize.h"
#include "problem/ops/linear.h"
#include "problem/weights/quantized_layout.h"

namespace maskforge {

constexpr bool is_integer(Quantization kind) {
  return kind == Quantization::int8 || kind == Quantization::int4;
}

constexpr int code_count(Quantization kind) { return kind == Quantization::int4 ? 16 : 256; }

inline i64 scale_bytes(const LinearParameters& options) {
  return is_integer(options.quantization) ? size_of(options.dtype) : 4;
}

inline double rounded_to(DType dtype, double value) {
  double element = 0;
  store_element(dtype, &element, 0, value);
  return load_element(dtype, &element, 0);
}

LinearParameters parameters_of(const LinearOptions& options);

QuantizedLayout quantized_layout(const Linear& operation);

// Whether values of this shape are the dense matrix. Refuses them if they are not the blocks
// either.
bool is_dense(std::string_view verb, const Mask& mask, const std::vector<i64>& shape);

// Refuses arrays of the wrong lengths, codes out of range, and scales that `dtype` cannot hold.
// Returns whether the codes are the dense matrix.
bool check_quantized(std::string_view verb, const Mask& mask, const QuantizedValues& values,
                     DType dtype);

void check_activations_shape(Shape shape);

// Calls visit(block, column, width, first element) for each stored run of a row of W, in values
// that are dense or BSR.
template <class Visit>
void visit_runs(const Mask& mask, bool dense, i64 row, Visit visit) {
  const Shape block = mask.block();
  const i64 cols = mask.shape().cols;
  i64 index = mask.row_start()[row / block.rows];
  for (const i64 block_col : mask.columns(row / block.rows)) {
    const i64 col = block_col * block.cols;
    visit(index, col, std::min(block.cols, cols - col),
          dense ? row * cols + col : (index * block.rows + row % block.rows) * block.cols);
    ++index;
  }
}

// Where QuantizedValues have the scale of an FP8 block, which holds the given element.
inline i64 fp8_scale_index(const Mask& mask, bool dense, i64 block, i64 row, i64 col) {
  return dense ? row / mask.block().rows * mask.grid().cols + col / mask.block().cols : block;
}

Bytes pack_quantized(const Linear& operation, const QuantizedValues& values);

}  // namespace maskforge
