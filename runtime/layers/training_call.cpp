#include "runtime/layers/training_call.h"

#include "problem/ops/weight_gradient.h"
#include "runtime/layers/linear_call.h"

namespace maskforge {
namespace {

// All of the BSR values, as one row.
Region values_region(const OperandChecks& check, std::string_view name, const void* start,
                     i64 blocks, Shape block, DType dtype) {
  constexpr i64 kAlignment = 16;
  if (blocks == 0) return {};
  check.pointer(name, start, kAlignment);
  const i64 count = blocks * block.rows * block.cols;
  return check.matrix(name, start, {1, count}, count, dtype);
}

std::optional<Call> product_call(const Operation& operation, const LinearOperands& operands,
                                 const void* values, const OperandChecks& check) {
  const auto& linear = static_cast<const Linear&>(operation);
  Call call = linear_call(linear, operands, check);
  if (operands.batch == 0) return std::nullopt;
  values_region(check, "values", values, linear.in_place().capacity, linear.mask().block(),
                linear.options().dtype);
  call.buffers[Linear::kW] = values;
  return call;
}

}  // namespace

std::optional<Call> pass_call(const Operation& operation, const ForwardOperands& operands,
                              const OperandChecks& check) {
  return product_call(operation,
                      {.x = operands.x,
                       .weights = {},
                       .bias = operands.bias,
                       .y = operands.y,
                       .batch = operands.batch,
                       .x_stride = operands.x_stride,
                       .y_stride = operands.y_stride},
                      operands.values, check);
}

std::optional<Call> pass_call(const Operation& operation, const InputGradientOperands& operands,
                              const OperandChecks& check) {
  return product_call(operation,
                      {.x = operands.dy,
                       .weights = {},
                       .y = operands.dx,
                       .batch = operands.batch,
                       .x_stride = operands.dy_stride,
                       .y_stride = operands.dx_stride},
                      operands.values, check);
}

std::optional<Call> pass_call(const Operation& operation, const WeightGradientOperands& operands,
                              const OperandChecks& check) {
  const auto& gradient = static_cast<const WeightGradient&>(operation);
  const auto [rows, cols] = gradient.shape();
  const i64 batch = check.batch(operands.batch);
  const i64 x_stride = check.stride("x", operands.x_stride, cols, 0);
  const i64 dy_stride = check.stride("dy", operands.dy_stride, rows, 0);
  if (gradient.capacity() == 0) return std::nullopt;
  const Region dw = values_region(check, "dw", operands.dw, gradient.capacity(),
                                  gradient.mask().block(), gradient.gradient_dtype());
  if (batch > 0) {
    const DType dtype = gradient.options().dtype;
    check.apart("dw", dw, "x", check.matrix("x", operands.x, {batch, cols}, x_stride, dtype));
    check.apart("dw", dw, "dy", check.matrix("dy", operands.dy, {batch, rows}, dy_stride, dtype));
  }
  return Call{{operands.x, operands.dy, operands.dw},
              {batch, x_stride, dy_stride, operands.accumulate ? 1 : 0}};
}

}  // namespace maskforge
