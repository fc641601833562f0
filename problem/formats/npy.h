// NumPy's .npy format, versions 1 to 3.
#pragma once

#include "problem/matrix.h"

namespace maskforge {

bool is_npy(ByteView file);

// A view of a file's bytes: bool, integers or floats, in either byte order and either layout.
class NpyArray {
 public:
  explicit NpyArray(ByteView file);

  const std::vector<i64>& shape() const { return shape_; }
  std::optional<DType> dtype() const;  // if the values are floating-point

  // All values, the last index running fastest. For arrays of up to two dimensions.
  std::vector<double> values() const;

  // The non-zero entries of an array of two dimensions.
  Matrix to_matrix(Content content) const;

 private:
  void parse_header(std::string_view header);
  void parse_type(std::string_view descr);
  double at(i64 row, i64 col, Shape shape) const;

  std::vector<i64> shape_;
  char kind_ = 0;
  int item_bytes_ = 0;
  bool big_endian_ = false;
  bool column_major_ = false;
  ByteView data_;
};

Bytes format_npy(std::string_view descr, const std::vector<i64>& shape, ByteView data);

}  // namespace maskforge
