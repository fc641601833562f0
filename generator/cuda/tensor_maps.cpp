#include "generator/cuda/tensor_maps.h"

#include "generator/cuda/window.h"

namespace maskforge {

Shape stored_block(const LinearProblem& problem) {
  const Shape block = problem.mask.block();
  return problem.is_transposed() ? Shape{block.cols, block.rows} : block;
}

// TMA counts in 32 bits, and wants rows that start at multiples of 16 bytes.
bool suits_tma(const LinearProblem& problem) {
  const Shape block = stored_block(problem);
  return problem.target.has(Feature::tma) && problem.element_bytes() == 2 &&
         problem.mask.shape().cols * problem.x_bytes() % 16 == 0 &&
         (!problem.window() || suits_im2col(*problem.window())) &&
         problem.capacity() * block.rows < i64{1} << 31 &&
         problem.capacity() * block.rows * block.cols / 256 < i64{1} << 28;
}

TensorMapArgument matrix_map(int buffer, Quantity rows, i64 cols, Quantity stride, Shape box,
                             int element_bytes) {
  stride.factor *= element_bytes;
  return {.buffer = buffer,
          .element_bytes = element_bytes,
          .sizes = {Quantity::constant(cols), rows},
          .stride_bytes = {stride},
          .box = {static_cast<u32>(box.cols), static_cast<u32>(box.rows)},
          .swizzle_bytes = static_cast<int>(box.cols) * element_bytes};
}

TensorMapArgument token_map(KernelBuilder& kernel, int buffer, int stride, i64 cols, Shape box,
                            int element_bytes) {
  kernel.require({.of_buffer = false, .slot = stride, .least = cols});
  return matrix_map(buffer, {.scalar = Linear::kBatch}, cols, {.scalar = stride}, box,
                    element_bytes);
}

void add_x_maps(KernelBuilder& kernel, const LinearProblem& problem, Shape box) {
  TensorMapArgument map = problem.window()
                              ? im2col_map(kernel, *problem.window(), box)
                              : token_map(kernel, Linear::kX, Linear::kXStride,
                                          problem.mask.shape().cols, box, problem.x_bytes());
  kernel.tensor_map("x_boxes", map);
  map.is_tail = true;
  kernel.tensor_map("x_tail", std::move(map));
  kernel.next_struct();
}

TensorMapArgument values_map(const LinearProblem& problem, const kernels::TileShape& tile) {
  if (!suits_tma(problem)) refuse("a capacity of {} blocks is too large", problem.capacity());
  const Shape block = stored_block(problem);
  return matrix_map(
      Linear::kW, Quantity::constant(std::max<i64>(1, problem.capacity() * block.rows)), block.cols,
      Quantity::constant(block.cols), {tile.value_rows(), tile.box_cols()}, tile.value_bytes);
}

}  // namespace maskforge
