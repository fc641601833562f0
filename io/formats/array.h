// Dense arrays of numbers, as .npy and safetensors files hold them.
#pragma once

#include "problem/mask/matrix.h"

namespace maskforge {

struct Scalar {
  enum class Kind { boolean, signed_integer, unsigned_integer, real, bfloat, complex };

  Kind kind = Kind::real;
  int bytes = 0;
  bool big_endian = false;

  bool is_integer() const { return kind == Kind::signed_integer || kind == Kind::unsigned_integer; }
  std::optional<DType> dtype() const;  // if it is floating-point and real

  // A complex value reads as complex_as_pattern has it.
  double load(const std::uint8_t* item) const;
};

// The size of an array, unless it overflows.
std::optional<i64> array_bytes(Scalar scalar, std::span<const i64> shape);

// Two sides, neither of them 0.
bool is_matrix_shape(std::span<const i64> shape);
// Refuses any other shape, and one over the limit.
void check_matrix_shape(std::span<const i64> shape);

// A view of bytes that hold the whole shape.
struct ArrayView {
  Scalar scalar;
  std::vector<i64> shape;
  bool column_major = false;
  ByteView data;

  i64 size() const { return std::ssize(data) / scalar.bytes; }
  // In the order of the bytes.
  double operator[](i64 index) const { return scalar.load(&data[index * scalar.bytes]); }

  // All values, the last index running fastest. For real arrays of up to two dimensions.
  std::vector<double> values() const;

  i64 count_non_zeros() const;
  // The non-zero entries of an array of two dimensions. Refuses what ValueCheck does.
  Matrix to_matrix(Content content) const;
};

}  // namespace maskforge
