#include "io/formats/array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/dtype.h"
#include "base/limits.h"
#include "io/formats/value_check.h"

namespace maskforge {
namespace {

static_assert(std::endian::native == std::endian::little, "values are read in place");

using Kind = Scalar::Kind;

template <class Word>
Word word_at(const std::uint8_t* item) {
  Word word;
  std::memcpy(&word, item, sizeof word);
  return word;
}

u64 bits_at(const std::uint8_t* item, int bytes, bool big_endian) {
  const u64 bits = bytes == 1   ? *item
                   : bytes == 2 ? word_at<std::uint16_t>(item)
                   : bytes == 4 ? word_at<u32>(item)
                                : word_at<u64>(item);
  return big_endian ? __builtin_bswap64(bits) >> (64 - 8 * bytes) : bits;
}

// The file does not say which of the 16-byte formats it has, so like NumPy we take this machine's.
double load_long_double(const std::uint8_t* item, bool big_endian) {
  std::array<std::uint8_t, 16> bytes{};
  std::copy_n(item, bytes.size(), bytes.begin());
  if (big_endian) std::ranges::reverse(bytes);
  const auto wide = std::bit_cast<long double>(bytes);
  const auto value = static_cast<double>(wide);
  if (std::isfinite(wide) && !std::isfinite(value)) refuse("a value is too large for f64");
  // A value too small for f64 is still part of the pattern.
  return value == 0 && wide != 0 ? std::copysign(std::numeric_limits<double>::denorm_min(), value)
                                 : value;
}

template <class Word, class Visit>
void visit_non_zero_words(const ArrayView& array, i64 begin, i64 end, Visit visit) {
  // Minus zero is zero.
  const auto counted = static_cast<Word>(static_cast<Word>(-1) >> (array.scalar.dtype() ? 1 : 0));
  const std::uint8_t* const data = array.data.data();
  for (i64 i = begin; i < end; ++i) {
    if ((word_at<Word>(data + i * sizeof(Word)) & counted) != 0) visit(i);
  }
}

// The types of checkpoints are tested without being converted, which is many times faster.
template <class Visit>
void visit_non_zeros(const ArrayView& array, i64 begin, i64 end, Visit visit) {
  const int bytes = array.scalar.big_endian ? 0 : array.scalar.bytes;
  if (bytes == 1) return visit_non_zero_words<std::uint8_t>(array, begin, end, visit);
  if (bytes == 2) return visit_non_zero_words<std::uint16_t>(array, begin, end, visit);
  if (bytes == 4) return visit_non_zero_words<u32>(array, begin, end, visit);
  for (i64 i = begin; i < end; ++i) {
    if (array[i] != 0) visit(i);
  }
}

// Whether the size is below 2^13. Judges by the highest 16 bits, and says no for the types that
// would have to be converted.
bool is_plainly_small(const ArrayView& array, i64 index) {
  const Scalar scalar = array.scalar;
  if (scalar.bytes == 1) return true;
  if (!scalar.dtype() || scalar.big_endian || scalar.bytes > 8) return false;
  const bool f16 = scalar.kind == Kind::real && scalar.bytes == 2;
  const int limit = f16 ? 0x7000 : scalar.bytes == 8 ? 0x40c0 : 0x4600;
  const auto top = word_at<std::uint16_t>(&array.data[(index + 1) * scalar.bytes - 2]);
  return (top & 0x7fff) < limit;
}

}  // namespace

std::optional<DType> Scalar::dtype() const {
  if (kind == Kind::bfloat) return DType::bf16;
  if (kind != Kind::real) return std::nullopt;
  return bytes == 2 ? DType::f16 : bytes == 4 ? DType::f32 : DType::f64;
}

double Scalar::load(const std::uint8_t* item) const {
  if (kind == Kind::complex) {
    const Scalar part{Kind::real, bytes / 2, big_endian};
    return complex_as_pattern(part.load(item), part.load(item + part.bytes));
  }
  if (bytes == 16) return load_long_double(item, big_endian);
  const u64 bits = bits_at(item, bytes, big_endian);
  if (const auto type = dtype()) return load_element(*type, &bits, 0);
  if (kind == Kind::boolean) return bits != 0 ? 1 : 0;
  if (kind == Kind::unsigned_integer) return static_cast<double>(bits);
  const int spare_bits = 64 - 8 * bytes;
  return static_cast<double>(static_cast<i64>(bits << spare_bits) >> spare_bits);
}

std::optional<i64> array_bytes(Scalar scalar, std::span<const i64> shape) {
  i64 bytes = scalar.bytes;
  for (const i64 side : shape) {
    if (__builtin_mul_overflow(bytes, side, &bytes)) return std::nullopt;
  }
  return bytes;
}

bool is_matrix_shape(std::span<const i64> shape) {
  return shape.size() == 2 && shape[0] > 0 && shape[1] > 0;
}

void check_matrix_shape(std::span<const i64> shape) {
  if (shape.size() != 2) {
    refuse("the array has the shape {}, but a matrix has 2 dimensions", shape_text(shape));
  }
  check_extent("shape", {shape[0], shape[1]});
}

std::vector<double> ArrayView::values() const {
  if (shape.size() > 2) refuse("the array has {} dimensions, not 1 or 2", shape.size());
  if (scalar.kind == Kind::complex) refuse("the values are complex, not real");
  const bool swap = column_major && shape.size() == 2;
  std::vector<double> result(size());
  for (i64 i = 0; i < size(); ++i)
    result[swap ? i % shape[0] * shape[1] + i / shape[0] : i] = (*this)[i];
  return result;
}

i64 ArrayView::count_non_zeros() const {
  i64 count = 0;
  visit_non_zeros(*this, 0, size(), [&](i64 /*index*/) { ++count; });
  return count;
}

Matrix ArrayView::to_matrix(Content content) const {
  check_matrix_shape(shape);
  check_real(scalar.kind == Kind::complex, content);
  const i64 entries = count_non_zeros();
  check_entries(entries);

  Matrix matrix{.shape = column_major ? Shape{shape[1], shape[0]} : Shape{shape[0], shape[1]},
                .traits = {.dtype = scalar.dtype()}};
  ValueCheck check;
  matrix.columns.reserve(entries);
  if (content == Content::values) matrix.values.reserve(entries);
  for (i64 line = 0; line < matrix.shape.rows; ++line) {
    const i64 start = line * matrix.shape.cols;
    visit_non_zeros(*this, start, start + matrix.shape.cols, [&](i64 index) {
      const i64 place = index - start;
      matrix.columns.push_back(static_cast<i32>(place));
      const bool known = matrix.traits.weighted && check.settled();
      if (content == Content::pattern && known && is_plainly_small(*this, index)) return;
      const double value = (*this)[index];
      check.see(column_major ? place : line, column_major ? line : place, value);
      if (content == Content::values) matrix.values.push_back(value);
      matrix.traits.weighted |= is_weight(value);
    });
    matrix.row_start.push_back(std::ssize(matrix.columns));
  }
  check.finish(matrix.shape, entries, matrix.traits.notes);
  return column_major ? transposed(matrix) : std::move(matrix);
}

}  // namespace maskforge
