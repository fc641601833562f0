#include "problem/formats/npy.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>

#include "problem/dtype.h"
#include "problem/limits.h"

namespace maskforge {
namespace {

static_assert(std::endian::native == std::endian::little, "values are read in place");

constexpr std::string_view kMagic = "\x93NUMPY";

std::string_view skip_spaces(std::string_view text) {
  return text.substr(std::min(text.size(), text.find_first_not_of(' ')));
}

// The header is a Python dict literal with three known keys. Returns what follows a key's colon.
std::string_view after_key(std::string_view header, std::string_view key) {
  for (const char quote : {'\'', '"'}) {
    const std::size_t at = header.find(fmt::format("{0}{1}{0}", quote, key));
    if (at == std::string_view::npos) continue;
    const std::string_view rest = skip_spaces(header.substr(at + key.size() + 2));
    if (rest.starts_with(':')) return skip_spaces(rest.substr(1));
  }
  refuse("the .npy header has no '{}'", key);
}

std::vector<i64> parse_shape(const std::string_view tuple) {
  if (!tuple.starts_with('(')) refuse("the .npy shape {} is no tuple", excerpt(tuple));
  std::vector<i64> shape;
  for (std::string_view rest = skip_spaces(tuple.substr(1)); !rest.starts_with(')');) {
    i64 length = 0;
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), length);
    if (error != std::errc() || length < 0) refuse("the .npy shape {} is bad", excerpt(tuple));
    shape.push_back(length);
    rest.remove_prefix(end - rest.data());
    if (rest.starts_with('L')) rest.remove_prefix(1);  // Python 2's long integers
    rest = skip_spaces(rest);
    if (rest.starts_with(',')) rest = skip_spaces(rest.substr(1));
  }
  return shape;
}

}  // namespace

bool is_npy(ByteView file) { return text_of(file).starts_with(kMagic); }

NpyArray::NpyArray(ByteView file) {
  if (!is_npy(file)) refuse("this is not a .npy file: it starts with {}", excerpt(text_of(file)));
  if (file.size() < 12) refuse("the file ends inside its .npy header");
  const int version = file[6];
  if (version < 1 || version > 3) refuse(".npy version {} is not supported", version);
  const std::size_t start = version == 1 ? 10 : 12;
  std::size_t length = 0;
  std::memcpy(&length, &file[8], start - 8);
  if (length > file.size() - start) refuse("the file ends inside its .npy header");
  parse_header(text_of(file.subspan(start, length)));
  data_ = file.subspan(start + length);

  i64 promised = item_bytes_;
  bool overflow = false;
  for (const i64 side : shape_) overflow |= __builtin_mul_overflow(promised, side, &promised);
  if (overflow || promised > std::ssize(data_)) {
    refuse("the file is cut short: its {} bytes of data cannot hold the shape ({})", data_.size(),
           fmt::join(shape_, ", "));
  }
}

void NpyArray::parse_header(std::string_view header) {
  const std::string_view descr = after_key(header, "descr");
  if (!descr.starts_with('\'') && !descr.starts_with('"')) {
    refuse("structured arrays are not supported; save a plain array of numbers");
  }
  parse_type(descr.substr(1, descr.find(descr.front(), 1) - 1));
  const std::string_view order = after_key(header, "fortran_order");
  column_major_ = order.starts_with("True");
  if (!column_major_ && !order.starts_with("False")) {
    refuse("the .npy header has {} for 'fortran_order'", excerpt(order));
  }
  shape_ = parse_shape(after_key(header, "shape"));
}

void NpyArray::parse_type(std::string_view descr) {
  constexpr std::string_view kKnown = "b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8";
  if (descr.size() != 3 || descr.find_first_of("<>|=") != 0 ||
      descr.find(' ') != std::string_view::npos ||
      kKnown.find(descr.substr(1)) == std::string_view::npos) {
    refuse("the array's type {} is not supported; save it as bool, integers or floats",
           excerpt(descr));
  }
  big_endian_ = descr[0] == '>';
  kind_ = descr[1];
  item_bytes_ = descr[2] - '0';
}

std::optional<DType> NpyArray::dtype() const {
  if (kind_ != 'f') return std::nullopt;
  return item_bytes_ == 2 ? DType::f16 : item_bytes_ == 4 ? DType::f32 : DType::f64;
}

double NpyArray::at(i64 row, i64 col, Shape shape) const {
  const i64 index = column_major_ ? col * shape.rows + row : row * shape.cols + col;
  const int spare_bits = 64 - 8 * item_bytes_;
  u64 bits = 0;
  std::memcpy(&bits, &data_[index * item_bytes_], item_bytes_);
  if (big_endian_) bits = __builtin_bswap64(bits) >> spare_bits;
  if (kind_ == 'f') return load_element(*dtype(), &bits, 0);
  if (kind_ == 'i') return static_cast<double>(static_cast<i64>(bits << spare_bits) >> spare_bits);
  return static_cast<double>(bits);
}

std::vector<double> NpyArray::values() const {
  if (shape_.size() > 2) refuse("the array has {} dimensions, not 1 or 2", shape_.size());
  const Shape shape{shape_.size() == 2 ? shape_[0] : 1, shape_.empty() ? 1 : shape_.back()};
  std::vector<double> result(shape.rows * shape.cols);
  for (i64 i = 0; i < std::ssize(result); ++i)
    result[i] = at(i / shape.cols, i % shape.cols, shape);
  return result;
}

Matrix NpyArray::to_matrix(Content content) const {
  if (shape_.size() != 2) {
    refuse("the array has the shape ({}), but a matrix has 2 dimensions", fmt::join(shape_, ", "));
  }
  Matrix matrix;
  matrix.shape = {shape_[0], shape_[1]};
  matrix.dtype = dtype();
  check_extent("shape", matrix.shape);
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    for (i64 col = 0; col < matrix.shape.cols; ++col) {
      const double value = at(row, col, matrix.shape);
      if (value == 0) continue;
      matrix.columns.push_back(static_cast<i32>(col));
      if (content == Content::values) matrix.values.push_back(value);
    }
    matrix.row_start.push_back(std::ssize(matrix.columns));
  }
  return matrix;
}

Bytes format_npy(std::string_view descr, const std::vector<i64>& shape, ByteView data) {
  constexpr i64 kPrefixBytes = 10;
  constexpr i64 kAlignment = 64;
  std::string header = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                   descr, fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  header.resize(round_up(kPrefixBytes + std::ssize(header) + 1, kAlignment) - kPrefixBytes - 1,
                ' ');
  header += '\n';
  header = std::string(kMagic) + '\1' + '\0' + static_cast<char>(header.size()) +
           static_cast<char>(header.size() >> 8) + header;
  Bytes file(header.size() + data.size());
  std::ranges::copy(data, std::ranges::copy(header, file.begin()).out);
  return file;
}

}  // namespace maskforge
