#include "runtime/layers/linear_call.h"

#include "base/dtype.h"
#include "base/limits.h"

namespace maskforge {
namespace {

// Checks the scales of FP8 operands, and adds them to the call.
void add_scales(const Linear& operation, const LinearOperands& operands, const Region& x,
                const Region& y, const OperandChecks& check, Call& call) {
  const i64 batch = operands.batch;
  const auto add = [&](const char* name, const float* scales, std::optional<i64> given, i64 length,
                       int buffer, int stride) {
    call.buffers.at(buffer) = scales;
    call.scalars.at(stride) = check.stride(name, given, batch, batch);
    return check.matrix(name, scales, {ceil_div(length, Linear::kFp8Group), batch},
                        call.scalars.at(stride), DType::f32);
  };
  const Region x_scales = add("x_scales", operands.x_scales, operands.x_scales_stride,
                              operation.shape().cols, Linear::kXScales, Linear::kXScalesStride);
  check.apart("y", y, "x_scales", x_scales);
  if (!operation.options().fp8_output) return;
  const Region y_scales = add("y_scales", operands.y_scales, operands.y_scales_stride,
                              operation.shape().rows, Linear::kYScales, Linear::kYScalesStride);
  check.apart("y_scales", y_scales, "x_scales", x_scales);
  check.apart("y_scales", y_scales, "x", x);
  check.apart("y_scales", y_scales, "y", y);
}

}  // namespace

Call linear_call(const Linear& operation, const LinearOperands& operands,
                 const OperandChecks& check) {
  const LinearParameters& options = operation.options();
  const Shape shape = operation.shape();
  const std::string_view x_name = operation.in_place().transposed ? "dy" : "x";
  const std::string_view y_name = operation.in_place().transposed ? "dx" : "y";
  const i64 batch = check.batch(operands.batch);
  if (!options.bias) check.absent("bias", operands.bias);
  if (!options.residual) check.absent("residual", operands.residual);
  const bool fp8 = options.quantization == Quantization::fp8;
  if ((operands.x_scales != nullptr && !fp8) ||
      (operands.y_scales != nullptr && !options.fp8_output))
    refuse("run: got scales for an operand that is not FP8; see quantization and fp8_output");
  const i64 x_stride = check.stride(x_name, operands.x_stride, shape.cols, 0);
  const i64 residual_stride = check.stride("residual", operands.residual_stride, shape.rows, 0);
  const i64 y_stride = check.stride(y_name, operands.y_stride, shape.rows, shape.rows);
  Call call{{operands.x, nullptr, operands.bias, operands.residual, operands.y},
            {batch, x_stride, residual_stride, y_stride}};
  if (batch == 0) return call;

  const DType dtype = options.dtype;
  const i64 size = size_of(dtype);
  const Region y = check.matrix(y_name, operands.y, {batch, shape.rows}, y_stride,
                                options.fp8_output ? 1 : size);
  const Region x = check.matrix(x_name, operands.x, {batch, shape.cols}, x_stride, fp8 ? 1 : size);
  check.apart(y_name, y, x_name, x);
  if (fp8) add_scales(operation, operands, x, y, check, call);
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

i64 workspace_up_to(const KernelSet& kernels, std::optional<i64> batch) {
  const Call call{.scalars = {batch.value_or(kernels.back().info.batch)}};
  if (batch && (*batch < 0 || *batch > kMaxBatch))
    refuse("a workspace's batch is {}, but must be from 0 to {}", *batch, kMaxBatch);
  i64 bytes = 0;
  for (const Kernel& kernel : kernels) bytes = std::max(bytes, kernel.workspace_bytes(call));
  return bytes;
}

}  // namespace maskforge
