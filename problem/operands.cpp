#include "problem/operands.h"

#include "base/dtype.h"
#include "base/limits.h"

namespace maskforge {

bool overlap(const Region& a, const Region& b) {
  if (a.end() <= b.start || b.end() <= a.start) return false;
  if (a.stride != b.stride || a.stride == 0) {
    return a.start == b.start || (a.stride <= a.row_bytes && b.stride <= b.row_bytes);
  }
  const i64 shift = ((b.start - a.start) % a.stride + a.stride) % a.stride;
  return shift < a.row_bytes || shift + b.row_bytes > a.stride;
}

i64 OperandChecks::batch(i64 value) const {
  if (value == kUnset) refuse("{}: the batch must be given", verb);
  if (value < 0 || value > kMaxBatch) {
    refuse("{}: the batch is {}, but must be from 0 to {}", verb, value, kMaxBatch);
  }
  return value;
}

i64 OperandChecks::stride(std::string_view name, i64 given, i64 length, i64 min) const {
  const i64 value = given == kUnset ? length : given;
  if (value < min || value > kMaxStride) {
    refuse("{}: {}_stride is {}, but must be from {} to {}", verb, name, value, min, kMaxStride);
  }
  return value;
}

void OperandChecks::absent(std::string_view name, const void* start) const {
  if (start != nullptr) {
    refuse("{0}: got a {1}, but the layer was requested without one; set {1} = true", verb, name);
  }
}

void OperandChecks::pointer(std::string_view name, const void* start, i64 alignment) const {
  if (start == nullptr) refuse("{}: {} is null", verb, name);
  if (reinterpret_cast<std::intptr_t>(start) % alignment != 0) {
    refuse("{}: {} is at {}, which is no multiple of {} bytes", verb, name, start, alignment);
  }
  place(name, start);
}

Region OperandChecks::matrix(std::string_view name, const void* start, Shape shape, i64 stride,
                             DType dtype) const {
  return matrix(name, start, shape, stride, i64{size_of(dtype)});
}

Region OperandChecks::matrix(std::string_view name, const void* start, Shape shape, i64 stride,
                             i64 size) const {
  pointer(name, start, size);
  if (shape.rows * stride > kMaxOperandElements)
    refuse("{}: {} spans more than any device holds", verb, name);
  return {reinterpret_cast<std::intptr_t>(start), shape.rows, shape.cols * size, stride * size};
}

void OperandChecks::apart(std::string_view output, const Region& a, std::string_view input,
                          const Region& b) const {
  if (overlap(a, b)) {
    refuse("{}: {} overlaps {}; the product cannot be done in place", verb, output, input);
  }
}

Region OperandChecks::values(std::string_view name, const void* start, i64 blocks, Shape block,
                             DType dtype) const {
  constexpr i64 kAlignment = 16;
  if (blocks == 0) return {};
  pointer(name, start, kAlignment);
  const i64 count = blocks * block.rows * block.cols;
  return matrix(name, start, {1, count}, count, dtype);
}

}  // namespace maskforge
