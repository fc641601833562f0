#include "runtime/linear_call.h"

#include "problem/dtype.h"
#include "problem/limits.h"

namespace maskforge {
namespace {

// A matrix in memory, measured in bytes.
struct Region {
  i64 start;
  i64 rows;
  i64 row_bytes;
  i64 stride;

  i64 end() const { return start + (rows - 1) * stride + row_bytes; }
  bool operator==(const Region&) const = default;
};

// Exact for equal strides, as when both are slices of one wider matrix, and for packed rows.
// Interleavings of unequal strides are the caller's to get right.
bool overlap(const Region& a, const Region& b) {
  if (a.end() <= b.start || b.end() <= a.start) return false;
  if (a.stride != b.stride || a.stride == 0) {
    return a.start == b.start || (a.stride <= a.row_bytes && b.stride <= b.row_bytes);
  }
  const i64 shift = ((b.start - a.start) % a.stride + a.stride) % a.stride;
  return shift < a.row_bytes || shift + b.row_bytes > a.stride;
}

i64 checked_stride(std::string_view name, std::optional<i64> stride, i64 length, i64 least) {
  const i64 value = stride.value_or(length);
  if (value < least || value > kMaxStride) {
    refuse("run: {}_stride is {}, but must be from {} to {}", name, value, least, kMaxStride);
  }
  return value;
}

void check_presence(std::string_view name, const void* pointer, bool wanted) {
  if (!wanted && pointer != nullptr) {
    refuse("run: got a {0}, but the layer was requested without one; set {0} = true", name);
  }
}

}  // namespace

void check_pointer(std::string_view name, const void* pointer, i64 alignment,
                   const Device& device) {
  if (pointer == nullptr) refuse("{} is null", name);
  if (reinterpret_cast<std::intptr_t>(pointer) % alignment != 0) {
    refuse("{} is at {}, which is no multiple of {} bytes", name, pointer, alignment);
  }
  const Device::Place place = device.place_of(pointer);
  if (place != Device::Place::device) {
    refuse("{} is in {} memory, but the layer runs on {}", name,
           place == Device::Place::host ? "host" : "another device's", device.spec());
  }
}

Call linear_call(const Linear& operation, const LinearOperands& operands, const Device& device) {
  const LinearParameters& options = operation.options();
  const Shape shape = operation.mask().shape();
  const i64 batch = operands.batch;
  if (batch < 0 || batch > kMaxBatch) {
    refuse("run: the batch is {}, but must be from 0 to {}", batch, kMaxBatch);
  }
  check_presence("bias", operands.bias, options.bias);
  check_presence("residual", operands.residual, options.residual);

  Call call;
  call.scalars[Linear::kBatch] = batch;
  call.scalars[Linear::kXStride] = checked_stride("x", operands.x_stride, shape.cols, 0);
  call.scalars[Linear::kResidualStride] =
      checked_stride("residual", operands.residual_stride, shape.rows, 0);
  call.scalars[Linear::kYStride] = checked_stride("y", operands.y_stride, shape.rows, shape.rows);
  call.buffers = {operands.x, nullptr, operands.bias, operands.residual, operands.y};
  if (batch == 0) return call;

  const i64 size = size_of(options.dtype);
  const auto region = [&](std::string_view name, const void* start, i64 rows, i64 cols,
                          i64 stride) {
    check_pointer(name, start, size, device);
    if (rows * stride > kMaxOperandElements) refuse("{} spans more than any device holds", name);
    return Region{reinterpret_cast<std::intptr_t>(start), rows, cols * size, stride * size};
  };
  const i64 y_stride = call.scalars[Linear::kYStride];
  const Region y = region("run: y", operands.y, batch, shape.rows, y_stride);
  if (overlap(y, region("run: x", operands.x, batch, shape.cols, call.scalars[Linear::kXStride]))) {
    refuse("run: y overlaps x; the product cannot be done in place");
  }
  if (options.bias && overlap(y, region("run: bias", operands.bias, 1, shape.rows, y_stride))) {
    refuse("run: y overlaps the bias");
  }
  if (options.residual) {
    const Region residual = region("run: residual", operands.residual, batch, shape.rows,
                                   call.scalars[Linear::kResidualStride]);
    if (residual != y && overlap(y, residual)) {
      refuse("run: y overlaps the residual; they must be the same matrix or apart");
    }
  }
  return call;
}

}  // namespace maskforge
