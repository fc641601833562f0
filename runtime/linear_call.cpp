#include "runtime/linear_call.h"

namespace maskforge {

Call linear_call(const Linear& operation, const LinearOperands& operands,
                 const OperandChecks& check) {
  const LinearParameters& options = operation.options();
  const Shape shape = operation.mask().shape();
  const std::string_view x_name = operation.in_place().transposed ? "dy" : "x";
  const std::string_view y_name = operation.in_place().transposed ? "dx" : "y";
  const i64 batch = check.batch(operands.batch);
  if (!options.bias) check.absent("bias", operands.bias);
  if (!options.residual) check.absent("residual", operands.residual);
  const i64 x_stride = check.stride(x_name, operands.x_stride, shape.cols, 0);
  const i64 residual_stride = check.stride("residual", operands.residual_stride, shape.rows, 0);
  const i64 y_stride = check.stride(y_name, operands.y_stride, shape.rows, shape.rows);
  const Call call{{operands.x, nullptr, operands.bias, operands.residual, operands.y},
                  {batch, x_stride, residual_stride, y_stride}};
  if (batch == 0) return call;

  const DType dtype = options.dtype;
  const Region y = check.matrix(y_name, operands.y, {batch, shape.rows}, y_stride, dtype);
  check.apart(y_name, y, x_name,
              check.matrix(x_name, operands.x, {batch, shape.cols}, x_stride, dtype));
  if (options.bias) {
    check.apart(y_name, y, "the bias",
                check.matrix("bias", operands.bias, {1, shape.rows}, y_stride, dtype));
  }
  if (options.residual) {
    const Region residual =
        check.matrix("residual", operands.residual, {batch, shape.rows}, residual_stride, dtype);
    if (residual != y && overlap(y, residual)) {
      refuse("run: y overlaps the residual; they must be the same matrix or apart");
    }
  }
  return call;
}

}  // namespace maskforge
