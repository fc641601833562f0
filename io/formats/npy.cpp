#include "io/formats/npy.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/dtype.h"
#include "base/fields.h"
#include "base/text_decoder.h"

namespace maskforge {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// The header is a Python dict literal with three known keys. Returns what follows a key's colon.
std::string_view after_key(std::string_view header, std::string_view key) {
  for (const char quote : {'\'', '"'}) {
    const std::size_t at = header.find(fmt::format("{0}{1}{0}", quote, key));
    if (at == std::string_view::npos) continue;
    const std::string_view rest = trimmed(header.substr(at + key.size() + 2));
    if (rest.starts_with(':')) return trimmed(rest.substr(1));
  }
  refuse("the .npy header has no '{}'", key);
}

std::vector<i64> parse_shape(const std::string_view tuple) {
  if (!tuple.starts_with('(')) refuse("the .npy shape {} is no tuple", excerpt(tuple));
  std::vector<i64> shape;
  for (std::string_view rest = trimmed(tuple.substr(1)); !rest.starts_with(')');) {
    i64 length = 0;
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), length);
    if (error != std::errc() || length < 0) refuse("the .npy shape {} is bad", excerpt(tuple));
    shape.push_back(length);
    rest.remove_prefix(end - rest.data());
    if (rest.starts_with('L')) rest.remove_prefix(1);  // Python 2's long integers
    rest = trimmed(rest);
    if (rest.starts_with(',')) rest = trimmed(rest.substr(1));
  }
  return shape;
}

std::string_view header_of(ByteView file) {
  if (!is_npy(file)) refuse("this is not a .npy file: it starts with {}", excerpt(text_of(file)));
  if (file.size() < 12) refuse("the file ends inside its .npy header");
  const int version = file[6];
  if (version < 1 || version > 3) refuse(".npy version {} is not supported", version);
  const i64 start = version == 1 ? 10 : 12;
  i64 length = 0;
  std::memcpy(&length, &file[8], start - 8);
  if (start + length > NpyHeader::kMaxBytes) {
    refuse("a .npy header of {} bytes is over the limit of {}", length, NpyHeader::kMaxBytes);
  }
  if (start + length > std::ssize(file)) refuse("the file ends inside its .npy header");
  return text_of(file.subspan(start, length));
}

std::string_view descr_of(std::string_view header) {
  const std::string_view descr = after_key(header, "descr");
  if (!descr.starts_with('\'') && !descr.starts_with('"')) {
    refuse("structured arrays are not supported; save a plain array of numbers");
  }
  return descr.substr(1, descr.find(descr.front(), 1) - 1);
}

Scalar parse_type(std::string_view descr) {
  if (descr == "|O") {
    refuse(
        "the array holds Python objects, which are never unpickled; save a plain array with "
        "numpy.save, or a sparse matrix with scipy.sparse.save_npz");
  }
  constexpr std::array kKnown{"b1", "i1", "i2", "i4", "i8",  "u1", "u2",  "u4",
                              "u8", "f2", "f4", "f8", "f16", "c8", "c16", "c32"};
  if (descr.find_first_of("<>|=") != 0 || std::ranges::count(kKnown, descr.substr(1)) == 0) {
    refuse("the array's type {} is not supported; save it as bool, integers or floats",
           excerpt(descr));
  }
  using Kind = Scalar::Kind;
  constexpr std::array kKinds{Kind::boolean, Kind::signed_integer, Kind::unsigned_integer,
                              Kind::real, Kind::complex};
  return {kKinds[std::string_view("biufc").find(descr[1])], std::stoi(std::string(descr.substr(2))),
          descr[0] == '>'};
}

}  // namespace

bool is_npy(ByteView file) { return text_of(file).starts_with(kMagic); }

NpyHeader::NpyHeader(ByteView start, i64 file_bytes) {
  const std::string_view header = header_of(start);
  scalar = parse_type(descr_of(header));
  const std::string_view order = after_key(header, "fortran_order");
  column_major = order.starts_with("True");
  if (!column_major && !order.starts_with("False")) {
    refuse("the .npy header has {} for 'fortran_order'", excerpt(order));
  }
  shape = parse_shape(after_key(header, "shape"));
  data_start = header.data() + header.size() - text_of(start).data();

  const i64 held = file_bytes - data_start;
  const std::optional<i64> promised = array_bytes(scalar, shape);
  if (!promised || *promised > held) {
    refuse("the file is cut short: its {} bytes of data cannot hold the shape {}", held,
           shape_text(shape));
  }
  if (*promised < held) {
    refuse("{} bytes follow the array of the shape {}; save one array to a file", held - *promised,
           shape_text(shape));
  }
}

ArrayView parse_npy(ByteView file) {
  const NpyHeader header(file, std::ssize(file));
  return {header.scalar, header.shape, header.column_major, file.subspan(header.data_start)};
}

std::optional<std::string> why_no_matrix(ByteView start) {
  const std::string_view header = header_of(start);
  const std::vector<i64> shape = parse_shape(after_key(header, "shape"));
  if (!is_matrix_shape(shape)) return fmt::format("its shape {} is no matrix", shape_text(shape));
  // Records, or objects, strings, raw bytes and dates.
  if (after_key(header, "descr").starts_with('[') ||
      descr_of(header).find_first_of("OSUVMm") == 1) {
    return "it holds no plain numbers";
  }
  return std::nullopt;
}

std::string parse_npy_string(ByteView file) {
  const std::string_view header = header_of(file);
  const std::string_view descr = descr_of(header);
  if (descr.find_first_of("SU") != 1) refuse("the type {} is no string", excerpt(descr));
  const char* const wide = descr[0] == '>' ? "UTF-32BE" : "UTF-32LE";
  const std::string text = decode_text({header.data() + header.size(), text_of(file).end()},
                                       descr[1] == 'U' ? wide : "UTF-8");
  return text.substr(0, text.find_last_not_of('\0') + 1);  // NumPy pads with zeros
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

NumpyType::NumpyType(const Matrix& matrix) {
  if (const auto dtype = matrix.traits.dtype) {
    descr_ = dtype == DType::f64 ? "<f8" : "<f4";
  } else if (std::ranges::none_of(matrix.values, is_weight)) {
    descr_ = "|b1";
  } else {
    const auto fits = [](double value) { return value >= -0x1p63 && value < 0x1p63; };
    descr_ = std::ranges::all_of(matrix.values, fits) ? "<i8" : "<f8";
  }
}

void NumpyType::store(Bytes& array, i64 index, double value) const {
  if (descr_[1] == 'f') {
    return store_element(bytes() == 8 ? DType::f64 : DType::f32, array.data(), index, value);
  }
  const auto whole = static_cast<i64>(value);
  std::memcpy(&array[index * bytes()], &whole, bytes());
}

Bytes format_npy(const Matrix& matrix) {
  const NumpyType type(matrix);
  const Shape shape = matrix.shape;
  Bytes data(shape.rows * shape.cols * type.bytes());
  for (i64 row = 0; row < shape.rows; ++row) {
    for (i64 entry = matrix.row_start[row]; entry < matrix.row_start[row + 1]; ++entry) {
      type.store(data, row * shape.cols + matrix.columns[entry], matrix.value(entry));
    }
  }
  return format_npy(type.descr(), {shape.rows, shape.cols}, data);
}

}  // namespace maskforge
