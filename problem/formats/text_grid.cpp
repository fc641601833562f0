#include "problem/formats/text_grid.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "problem/formats/fields.h"
#include "problem/formats/grid_frame.h"
#include "problem/formats/grid_line.h"
#include "problem/limits.h"

namespace maskforge {
namespace {

// Whether a row or column is 0, 1, 2... or 1, 2, 3..., written as integers.
class Counter {
 public:
  void see(std::string_view field) {
    if (seen_ == 0) next_ = field == "1" ? 1 : 0;
    counting_ = counting_ && field == std::to_string(next_++);
    ++seen_;
  }
  // Two numbers make no run.
  i64 run() const { return counting_ && seen_ > 2 ? seen_ : 0; }

 private:
  i64 seen_ = 0;
  i64 next_ = 0;
  bool counting_ = true;
};

// Whether a row or column is three or more whole numbers that rise, in any spelling.
class Ascent {
 public:
  void see(std::optional<double> value) {
    rising_ = rising_ && value && *value == std::floor(*value) && (seen_ == 0 || *value > last_);
    last_ = value.value_or(0);
    ++seen_;
  }
  bool holds() const { return rising_ && seen_ > 2; }

 private:
  i64 seen_ = 0;
  double last_ = 0;
  bool rising_ = true;
};

// What only the whole grid can tell about a field.
struct Doubt {
  i64 line = 0;  // of the first field that raised it
  std::string field;
  bool settled = false;

  void raise(i64 number, std::string_view text) {
    if (line != 0) return;
    line = number;
    field = excerpt(text);
  }
  bool open() const { return line != 0 && !settled; }
};

// As in 1,234.
bool may_group_thousands(std::string_view field) {
  if (field.starts_with('-')) field.remove_prefix(1);
  const std::size_t comma = field.find(',');
  return comma >= 1 && comma <= 3 && field.size() == comma + 4 && field[0] != '0';
}

class GridReader {
 public:
  GridReader(const GridFrame& frame, Content content) : frame_(frame), content_(content) {}

  void read(Lines& lines) {
    std::vector<std::string_view> fields;
    while (const std::optional<std::string_view> line = lines.next()) {
      if (lines.number() < frame_.first_line) continue;
      split_grid_line(*line, fields);
      if (fields.empty() && matrix_.shape.rows > 0) see_empty_line(*line, lines.number());
      if (!fields.empty()) lines.naming_line([&] { read_row(fields, lines.number()); });
    }
    if (matrix_.shape.rows == 0) refuse("the file has no rows");
  }

  // The frame with a first row or column that numbers the others, if there is one.
  std::optional<GridFrame> wider_frame() const {
    const bool header = !frame_.headed && top_.run() > 0 && matrix_.shape.rows > 1;
    const bool labels = !frame_.labelled && left_.run() > 0 && matrix_.shape.cols > 1;
    if (!header && !labels) return std::nullopt;
    // Weights may count up by chance, unless they have fractions and the run is long.
    constexpr i64 kLongRun = 8;
    if (inner_weights_ && !(fractions_ && (header ? top_ : left_).run() >= kLongRun)) {
      refuse(
          "line {}: the first {} counts up, so it may be {} or values; remove it, or write "
          "its numbers with a decimal point",
          first_line_, header ? "row" : "column", header ? "a header" : "labels");
    }
    GridFrame frame = frame_;
    if (header) {
      frame.first_line = first_line_ + 1;
      frame.headed = true;
      frame.notes.push_back(fmt::format("line {} is taken for column numbers", first_line_));
    } else {
      frame.labelled = true;
      frame.notes.emplace_back("the first column is taken for row numbers");
    }
    return frame;
  }

  Matrix finish() {
    if ((top_ascent_.holds() || left_ascent_.holds()) && !inner_weights_ &&
        std::min(matrix_.shape.rows, matrix_.shape.cols) > 1) {
      refuse("line {}: the first {} rises while all else is 0 or 1, so it may be {}; remove it",
             first_line_, top_ascent_.holds() ? "row" : "column",
             top_ascent_.holds() ? "a header" : "labels");
    }
    if (run_of_bits_.open()) {
      refuse("line {}: {} is not 0 or 1; separate all entries or none", run_of_bits_.line,
             run_of_bits_.field);
    }
    if (comma_.open() && content_ == Content::values) {
      refuse("line {}: the comma in {} may mark decimals or thousands; write a decimal point",
             comma_.line, comma_.field);
    }
    if (fractions_ && matrix_.traits.weighted) matrix_.traits.dtype = DType::f64;
    matrix_.traits.notes = frame_.notes;
    if (hollow_line_ != 0) {
      matrix_.traits.notes.push_back(
          fmt::format("line {} has only separators, and is taken for a blank line", hollow_line_));
    }
    return std::move(matrix_);
  }

 private:
  void see_empty_line(std::string_view line, i64 number) {
    if (trimmed(line) == "[") {
      refuse("line {}: a row is spread over several lines; write each row on one", number);
    }
    const bool hollow = line.find_first_not_of(" \t,;") == std::string_view::npos &&
                        line.find_first_of("\t,;") != std::string_view::npos;
    if (hollow && hollow_line_ == 0) hollow_line_ = number;
  }

  void read_row(std::span<const std::string_view> fields, i64 line) {
    if (matrix_.shape.rows == 0) first_line_ = line;
    if (frame_.labelled) fields = fields.subspan(1);
    const bool unseparated = fields.size() == 1 && is_bits(fields[0]);
    const i64 width = unseparated ? std::ssize(fields[0]) : std::ssize(fields);
    for (i64 col = 0; col < width; ++col) {
      const double value = unseparated ? fields[0][col] - '0' : read_field(fields[col], line, col);
      if (value == 0) continue;
      matrix_.columns.push_back(static_cast<i32>(col));
      if (content_ == Content::values) matrix_.values.push_back(value);
    }
    if (matrix_.shape.rows > 0 && width != matrix_.shape.cols) {
      refuse("it has {} entries, but the rows above have {}", width, matrix_.shape.cols);
    }
    matrix_.shape = {matrix_.shape.rows + 1, width};
    check_extent("shape", matrix_.shape);
    check_entries(std::ssize(matrix_.columns));
    matrix_.row_start.push_back(std::ssize(matrix_.columns));
  }

  double read_field(std::string_view field, i64 line, i64 col) {
    if (matrix_.shape.rows == 0) {
      top_.see(field);
      top_ascent_.see(grid_value(field));
    }
    if (col == 0) {
      left_.see(field);
      left_ascent_.see(grid_value(field));
    }
    if (field == "0") return 0;
    if (field == "1") return 1;
    if (field.empty()) refuse("entry {} is empty; write 0", col + 1);
    const std::optional<double> value = grid_value(field);
    if (!value) refuse("{} is not 0 or 1 or another number", excerpt(field));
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
    inner_weights_ |= is_weight(*value) && col > 0 && matrix_.shape.rows > 0;
    return *value;
  }

  const GridFrame& frame_;
  Content content_;
  Matrix matrix_;
  i64 first_line_ = 0;
  Counter top_;
  Counter left_;
  Ascent top_ascent_;
  Ascent left_ascent_;
  i64 hollow_line_ = 0;  // the first that has separators and no entries
  Doubt run_of_bits_;    // 10 is ten only among other weights
  Doubt comma_;
  bool fractions_ = false;
  bool inner_weights_ = false;  // outside the first row and column
};

}  // namespace

Matrix parse_text_grid(Lines lines, Content content) {
  GridFrame frame = find_grid_frame(lines.restarted());
  while (true) {
    GridReader reader(frame, content);
    reader.read(lines);
    std::optional<GridFrame> wider = reader.wider_frame();
    if (!wider) return reader.finish();
    frame = std::move(*wider);
    lines = lines.restarted();
  }
}

std::string format_text_grid(const Matrix& matrix, char separator) {
  std::string text;
  text.reserve(2 * matrix.shape.rows * matrix.shape.cols);
  for (i64 row = 0; row < matrix.shape.rows; ++row) {
    i64 entry = matrix.row_start[row];
    for (i64 col = 0; col < matrix.shape.cols; ++col) {
      const bool stored = entry < matrix.row_start[row + 1] && matrix.columns[entry] == col;
      const double value = stored ? matrix.value(entry++) : 0;
      if (!std::isfinite(value)) refuse("a text grid cannot hold the value {}", value);
      if (!is_weight(value)) {
        text += value == 0 ? '0' : '1';
      } else {
        // With its point, a whole number cannot be taken for a run of bits or a column's number.
        const std::string number = fmt::format("{}", value);
        text += number.find_first_of(".e") == std::string::npos ? number + ".0" : number;
      }
      text += col + 1 == matrix.shape.cols ? '\n' : separator;
    }
  }
  return text;
}

}  // namespace maskforge
