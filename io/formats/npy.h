// NumPy's .npy format, versions 1 to 3.
#pragma once

#include "io/formats/array.h"

namespace maskforge {

bool is_npy(ByteView file);

struct NpyHeader {
  static constexpr i64 kMaxBytes = i64{1} << 17;

  // `start` is at least the first kMaxBytes of the file. Refuses a shape that does not fill it.
  NpyHeader(ByteView start, i64 file_bytes);

  Scalar scalar;
  std::vector<i64> shape;
  bool column_major = false;
  i64 data_start = 0;
};

// A view of a file's bytes: numbers or bool, in either byte order and either layout.
ArrayView parse_npy(ByteView file);

// Why a sound file is no matrix of numbers, if it is none. `start` is as for NpyHeader.
std::optional<std::string> why_no_matrix(ByteView start);

// The text of a file that holds one string.
std::string parse_npy_string(ByteView file);

Bytes format_npy(std::string_view descr, const std::vector<i64>& shape, ByteView data);

// The narrowest type of NumPy and SciPy that holds a matrix's values as they are.
class NumpyType {
 public:
  explicit NumpyType(const Matrix& matrix);

  std::string_view descr() const { return descr_; }
  int bytes() const { return descr_.back() - '0'; }
  void store(Bytes& array, i64 index, double value) const;

 private:
  std::string_view descr_;
};

Bytes format_npy(const Matrix& matrix);

}  // namespace maskforge
