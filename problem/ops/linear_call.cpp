// The operands of the linear products, and their checks.
#include "base/dtype.h"
#include "problem/ops/weight_gradient.h"

namespace maskforge {
namespace {

using L = Linear;

// The scales of FP8 operands.
void check_scales(const Linear& operation, const Region& x, const Region& y,
                  const OperandChecks& check, Call& call) {
  const i64 batch = call.scalars[L::kBatch];
  const auto region = [&](const char* name, i64 length, L::Buffer buffer, L::Scalar slot) {
    const i64 stride = call.scalars[slot] = check.stride(name, call.scalars[slot], batch, batch);
    return check.matrix(name, call.buffers[buffer], {ceil_div(length, L::kFp8Group), batch}, stride,
                        DType::f32);
  };
  const Region x_scales =
      region("x_scales", operation.shape().cols, L::kXScales, L::kXScalesStride);
  check.apart("y", y, "x_scales", x_scales);
  if (!operation.options().fp8_output) return;
  const Region y_scales =
      region("y_scales", operation.shape().rows, L::kYScales, L::kYScalesStride);
  check.apart("y_scales", y_scales, "x_scales", x_scales);
  check.apart("y_scales", y_scales, "x", x);
  check.apart("y_scales", y_scales, "y", y);
}

}  // namespace

std::vector<Operand> Linear::operands() const {
  using enum Operand::Kind;
  const std::string x = in_place_.transposed ? "dy" : "x";
  const std::string y = in_place_.transposed ? "dx" : "y";
  std::vector<Operand> all{{"batch", optional_scalar, kBatch},
                           {x, buffer, kX},
                           {x + "_stride", optional_scalar, kXStride},
                           {y, buffer, kY},
                           {y + "_stride", optional_scalar, kYStride},
                           {"bias", buffer, kBias},
                           {"residual", buffer, kResidual},
                           {"residual_stride", optional_scalar, kResidualStride},
                           {"x_scales", buffer, kXScales},
                           {"x_scales_stride", optional_scalar, kXScalesStride},
                           {"y_scales", buffer, kYScales},
                           {"y_scales_stride", optional_scalar, kYScalesStride}};
  if (reads_in_place()) all.push_back({"values", buffer, kW});
  if (options_.experts > 0) all.push_back({"ends", buffer, kEnds});
  return all;
}

bool Linear::check_call(Call& call, const OperandChecks& check) const {
  const auto& buffers = call.buffers;
  auto& scalars = call.scalars;
  const auto [rows, cols] = shape_;
  const std::string_view x_name = in_place_.transposed ? "dy" : "x";
  const std::string_view y_name = in_place_.transposed ? "dx" : "y";
  const i64 batch = check.batch(scalars[kBatch]);
  if (!options_.bias) check.absent("bias", buffers[kBias]);
  if (!options_.residual) check.absent("residual", buffers[kResidual]);
  const bool fp8 = options_.quantization == Quantization::fp8;
  if ((buffers[kXScales] != nullptr && !fp8) ||
      (buffers[kYScales] != nullptr && !options_.fp8_output))
    refuse("run: got scales for an operand that is not FP8; see quantization and fp8_output");
  if (!fp8) scalars[kXScalesStride] = 0;
  if (!options_.fp8_output) scalars[kYScalesStride] = 0;
  if (!options_.residual) scalars[kResidualStride] = kUnset;
  scalars[kXStride] = check.stride(x_name, scalars[kXStride], cols, 0);
  scalars[kResidualStride] = check.stride("residual", scalars[kResidualStride], rows, 0);
  scalars[kYStride] = check.stride(y_name, scalars[kYStride], rows, rows);
  if (batch == 0) return false;

  const DType dtype = options_.dtype;
  const i64 size = size_of(dtype);
  const Region y = check.matrix(y_name, buffers[kY], {batch, rows}, scalars[kYStride],
                                options_.fp8_output ? 1 : size);
  const Region x =
      check.matrix(x_name, buffers[kX], {batch, cols}, scalars[kXStride], fp8 ? 1 : size);
  check.apart(y_name, y, x_name, x);
  if (fp8) check_scales(*this, x, y, check, call);
  if (options_.bias) {
    const Shape biases{1, options_.parts() * rows};
    check.apart(y_name, y, "the bias",
                check.matrix("bias", buffers[kBias], biases, scalars[kYStride], dtype));
  }
  if (options_.residual) {
    const Region residual = check.matrix("residual", buffers[kResidual], {batch, rows},
                                         scalars[kResidualStride], dtype);
    if (residual != y && overlap(y, residual))
      refuse("run: y overlaps the residual; they must be the same matrix or apart");
  }
  if (reads_in_place())
    check.values("values", buffers[kW], in_place_.capacity, mask_.block(), dtype);
  if (options_.experts > 0) check.pointer("ends", buffers[kEnds], sizeof(i32));
  return true;
}

std::vector<Operand> WeightGradient::operands() const {
  using enum Operand::Kind;
  std::vector<Operand> all{{"batch", optional_scalar, kBatch},        {"x", buffer, kX},
                           {"x_stride", optional_scalar, kXStride},   {"dy", buffer, kDy},
                           {"dy_stride", optional_scalar, kDyStride}, {"dw", buffer, kDw},
                           {"accumulate", scalar, kAccumulate}};
  if (options_.experts > 0) all.push_back({"ends", buffer, kEnds});
  return all;
}

bool WeightGradient::check_call(Call& call, const OperandChecks& check) const {
  const auto& buffers = call.buffers;
  auto& scalars = call.scalars;
  const auto [rows, cols] = shape();
  const i64 batch = check.batch(scalars[kBatch]);
  scalars[kXStride] = check.stride("x", scalars[kXStride], cols, 0);
  scalars[kDyStride] = check.stride("dy", scalars[kDyStride], rows, 0);
  scalars[kAccumulate] = scalars[kAccumulate] != 0 ? 1 : 0;
  if (capacity() == 0) return false;
  const Region dw = check.values("dw", buffers[kDw], capacity(), mask_.block(), gradient_dtype());
  if (batch > 0) {
    const DType dtype = options_.dtype;
    check.apart("dw", dw, "x",
                check.matrix("x", buffers[kX], {batch, cols}, scalars[kXStride], dtype));
    check.apart("dw", dw, "dy",
                check.matrix("dy", buffers[kDy], {batch, rows}, scalars[kDyStride], dtype));
  }
  if (options_.experts > 0) check.pointer("ends", buffers[kEnds], sizeof(i32));
  return true;
}

}  // namespace maskforge
