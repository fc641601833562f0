#include "io/formats/text_grid.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fields.h"
#include "base/limits.h"
#include "io/formats/grid_frame.h"
#include "io/formats/grid_line.h"
#include "io/formats/value_check.h"

namespace maskforge {
namespace {

constexpr const char* kFirstRowAdvice =
    "; if this line is a title or column numbers, start it with #, and remove any row numbers";

// A field that is refused unless another one shows how to read it.
struct Doubt {
  std::string place;  // the line and text of the first such field
  bool settled = false;

  void raise(i64 line, std::string_view field) {
    if (place.empty()) place = fmt::format("line {}: {}", line, excerpt(field));
  }
  bool open() const { return !place.empty() && !settled; }
};

// As in 1,234.
bool may_group_thousands(std::string_view field) {
  if (field.starts_with('-')) field.remove_prefix(1);
  const std::size_t comma = field.find(',');
  return comma >= 1 && comma <= 3 && field.size() == comma + 4 && field[0] != '0';
}

class GridReader {
 public:
  GridReader(GridFrame frame, Content content) : frame_(std::move(frame)), content_(content) {}

  Matrix read(Lines lines) && {
    std::vector<std::string_view> fields;
    while (const std::optional<std::string_view> line = lines.next()) {
      if (lines.number() < frame_.first_line) continue;
      lines.naming_line([&] {
        split_grid_line(*line, fields);
        if (fields.empty()) return see_empty_line(*line, lines.number());
        if (frame_.labelled && !frame_.values_only) refuse_total("row", fields[0]);
        read_row(std::span(fields).subspan(frame_.labelled ? 1 : 0), lines.number());
      });
    }
    if (matrix_.shape.rows == 0) refuse("the file has no rows");
    if (run_of_bits_.open() && !frame_.values_only) {
      refuse(
          "{} is not 0 or 1; separate all entries or none, or if it is one number, start the file "
          "with the line '{}'",
          run_of_bits_.place, kValuesOnly);
    }
    if (comma_.open() && content_ == Content::values) {
      refuse("{} has a comma that may mark decimals or thousands; write a decimal point",
             comma_.place);
    }
    if (fractions_ && matrix_.traits.weighted) matrix_.traits.dtype = DType::f64;
    matrix_.traits.notes = frame_.notes;
    values_.finish(matrix_.shape, std::ssize(matrix_.columns), matrix_.traits.notes);
    return std::move(matrix_);
  }

 private:
  void see_empty_line(std::string_view line, i64 number) {
    if (matrix_.shape.rows == 0) return;
    if (trimmed(line) == "[") refuse("a row is spread over several lines; write each row on one");
    if (!std::ranges::all_of(line, parts_fields) || std::exchange(hollow_line_, true)) return;
    frame_.notes.push_back(
        fmt::format("line {} has only separators, and is taken for a blank line", number));
  }

  void read_row(std::span<const std::string_view> fields, i64 line) {
    const i64 row = matrix_.shape.rows;
    const i64 width = std::ssize(fields);
    for (i64 col = 0; col < width; ++col) {
      const double value = read_field(fields[col], line, col);
      if (value == 0) continue;
      values_.see(row, col, value);
      matrix_.columns.push_back(static_cast<i32>(col));
      if (content_ == Content::values) matrix_.values.push_back(value);
    }
    if (row > 0 && width != matrix_.shape.cols) {
      refuse("it has {} entries, but the rows above have {}", width, matrix_.shape.cols);
    }
    matrix_.shape = {row + 1, width};
    check_extent("shape", matrix_.shape);
    check_entries(std::ssize(matrix_.columns));
    matrix_.row_start.push_back(std::ssize(matrix_.columns));
  }

  double read_field(std::string_view field, i64 line, i64 col) {
    if (field == "0") return 0;
    if (field == "1") return 1;
    const char* const advice = matrix_.shape.rows == 0 ? kFirstRowAdvice : "";
    if (field.empty()) {
      refuse("entry {} is empty; write 0{}{}", col + 1,
             col == 0 ? ", or remove the empty column or the indent" : "", advice);
    }
    const std::optional<double> value = grid_value(field);
    if (!value) refuse("{} is not 0 or 1 or another number{}", shown_field(field), advice);
    // These stand for a missing value, or for a masked-out score.
    if (!std::isfinite(*value))
      refuse("{} is no finite number; write 0 for no entry", excerpt(field));
    if (is_bits(field) && field[0] == '0') {
      refuse("{} is not 0 or 1; separate all entries or none", excerpt(field));
    }
    if (is_bits(field)) {
      run_of_bits_.raise(line, field);
    } else {
      run_of_bits_.settled |= is_weight(*value);
    }
    if (may_group_thousands(field)) {
      comma_.raise(line, field);
    } else {
      comma_.settled |= field.find(',') != std::string_view::npos;
    }
    fractions_ |=
        *value != std::floor(*value) || field.find_first_of(".,") != std::string_view::npos;
    matrix_.traits.weighted |= is_weight(*value);
    return *value;
  }

  GridFrame frame_;
  Content content_;
  Matrix matrix_;
  ValueCheck values_;
  bool hollow_line_ = false;  // one with separators and no entries has been seen
  Doubt run_of_bits_;         // 10 is ten only among other weights
  Doubt comma_;
  bool fractions_ = false;
};

std::string field_of(double value) {
  if (!std::isfinite(value)) refuse("a text grid cannot hold the value {}", value);
  if (!is_weight(value)) return value == 0 ? "0" : "1";
  // With its point, a whole number cannot be taken for a run of bits, or for a name.
  const std::string number = fmt::format("{}", value);
  return number.find_first_of(".e") == std::string::npos ? number + ".0" : number;
}

}  // namespace

Matrix parse_text_grid(const Lines& lines, Content content) {
  return GridReader(find_grid_frame(lines.restarted()), content).read(lines.restarted());
}

std::string format_text_grid(const Matrix& matrix, char separator) {
  std::string text;
  text.reserve(2 * matrix.shape.rows * matrix.shape.cols);
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    i64 entry = matrix.row_start[row];
    for (i64 col = 0; col < matrix.shape.cols; ++col) {
      const bool stored = entry < matrix.row_start[row + 1] && matrix.columns[entry] == col;
      text += field_of(stored ? matrix.value(entry++) : 0);
      text += col + 1 == matrix.shape.cols ? '\n' : separator;
    }
  }
  return text;
}

}  // namespace maskforge
